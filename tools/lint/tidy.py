"""Runs clang-tidy on the given sources, and on the project's headers that they include.

Also writes compile_commands.json, which editors can use. Run it from the repository's root.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Highway would otherwise include each kernel once for every target.
ONE_TARGET = ["-DHWY_COMPILE_ONLY_STATIC", "-march=znver4"]
GCC_ONLY = re.compile(r"-fno-canonical-system-headers|-fno-tree-pre|--param=|-includetools/build/")
# They bear on no check, and a precompiled header would have to agree on them.
CODE_GENERATION = re.compile(
    r"-O\d|-[DU](_FORTIFY|HWY_DISABLED)|-f(no-)?(sanitize|visibility|trapping|fp-contract)"
)
# Each lends its flags to a precompiled header: for tests, and for the rest.
TYPICAL = {True: "tests/layer/layer_test.cc", False: "moe/layer/layer.cc"}


def output_of(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return result.stdout.strip()


def write_compile_commands() -> dict[str, list[str]]:
    """Returns each source's flags for clang-tidy."""
    # The wildcard leaves out what is manual.
    manual = (
        "//backends/cuda:backend //python:binding //python:emulated_core.so "
        "//tests/parallel:mpi_cases //tools/mpi:main //transports:mpi"
    )
    query = f"mnemonic(CppCompile, //... + set({manual}))"
    graph = json.loads(output_of("./bazelw", "aquery", "--output=jsonproto", query))
    external = Path("external")
    external.unlink(missing_ok=True)
    external.symlink_to(Path(output_of("./bazelw", "info", "output_base")) / "external")
    prefix = output_of("tools/env/ensure.sh", "deps")
    clang = [
        "clang++",
        f"--gcc-toolchain={prefix}",
        f"--sysroot={prefix}/x86_64-conda-linux-gnu/sysroot",
        "-Wno-unknown-warning-option",
        # For the sanitizers' headers, which this clang does not ship.
        "-idirafter"
        + output_of(f"{prefix}/bin/x86_64-conda-linux-gnu-gcc", "-print-file-name=include"),
    ]
    entries, flags = {}, {}
    for action in graph["actions"]:
        arguments = [a for a in action["arguments"][1:] if not GCC_ONLY.match(a)]
        file = arguments[arguments.index("-c") + 1]
        entries[file] = {"directory": os.getcwd(), "arguments": clang + arguments, "file": file}
        dependencies = arguments.index("-MD")  # Followed by -MF and its file.
        own = arguments[:dependencies] + arguments[dependencies + 3 : arguments.index("-c")]
        flags[file] = clang[1:] + ONE_TARGET + [a for a in own if not CODE_GENERATION.match(a)]
    Path("compile_commands.json").write_text(json.dumps(list(entries.values()), indent=1))
    return flags


def precompile(flags: list[str], output: str) -> str:
    header = ["-xc++-header", "tools/build/libraries.h", "-fpch-instantiate-templates"]
    output_of("clang-22", *flags, *header, "-o", output)
    return output


def passes(file: str, flags: list[str]) -> bool:
    result = subprocess.run(
        ["clang-tidy", "--quiet", file, "--", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        print(result.stdout, file=sys.stderr, flush=True)
    return result.returncode == 0


def main(files: list[str]) -> int:
    flags = write_compile_commands()
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(cores) as pool:
        headers = {
            is_test: pool.submit(precompile, flags[file], f"{work}/{is_test}.pch")
            for is_test, file in TYPICAL.items()
        }

        def check(file: str) -> bool:
            if file not in flags:  # No target here builds it, as with the example's.
                return passes(file, flags[TYPICAL[True]])
            header = headers["external/googletest" in flags[file]].result()
            return passes(file, [*flags[file], "-include-pch", header])

        results = list(pool.map(check, files))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
