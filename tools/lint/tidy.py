"""Runs clang-tidy on the given sources, and on the project's headers that they include.

Also writes compile_commands.json, which editors can use. Run it from the repository's root.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Highway would otherwise include each kernel once for every target.
ONE_TARGET = ["-DHWY_COMPILE_ONLY_STATIC", "-march=znver4"]
GCC_ONLY = {"-fno-canonical-system-headers", "-fno-tree-pre", "--param=asan-use-after-return=0"}


def output_of(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return result.stdout.strip()


def write_compile_commands() -> None:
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
    entries = {}
    for action in graph["actions"]:
        arguments = [a for a in action["arguments"][1:] if a not in GCC_ONLY]
        file = arguments[arguments.index("-c") + 1]
        entries[file] = {"directory": os.getcwd(), "arguments": clang + arguments, "file": file}
    Path("compile_commands.json").write_text(json.dumps(list(entries.values()), indent=1))


def passes(file: str) -> bool:
    extra = [f"--extra-arg={flag}" for flag in ONE_TARGET]
    result = subprocess.run(
        ["clang-tidy", "--quiet", "-p=.", *extra, file],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        print(result.stdout, file=sys.stderr, flush=True)
    return result.returncode == 0


def main(files: list[str]) -> int:
    write_compile_commands()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, files))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
