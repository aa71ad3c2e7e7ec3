"""Checks that tools/build/abseil.bzl lists every Abseil header that the given files include.

The pinned environment exposes all of Abseil under each label, so a missing dependency would
otherwise show only in a project that takes Abseil from the Bazel registry.
"""

import re
import runpy
import sys
from pathlib import Path

TABLE = "tools/build/abseil.bzl"


def main(files: list[str]) -> int:
    listed = {
        f"{package}/{header}"
        for package, targets in runpy.run_path(TABLE)["ABSEIL"].items()
        for headers in targets.values()
        for header in headers
    }
    missing = [
        f"{file}: {header} is not listed in {TABLE}"
        for file in files
        for header in re.findall(r'#include ["<](absl/[^">]+)', Path(file).read_text("utf-8"))
        if header not in listed
    ]
    for message in missing:
        print(message, file=sys.stderr)
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
