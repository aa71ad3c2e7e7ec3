#!/usr/bin/env python3
"""Counts the instructions that a GPU thread issues for each weight in a small batch's product.

It compiles the kernels and reads their disassembly, so it needs no GPU. The count is of every
instruction in the innermost loop that has the tensor-core multiplications, taken or not.
"""

import argparse
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
OBJECT = "bazel-bin/backends/cuda/_objs/kernels_objects/all_kernels.cu.pic.o"
# What a kernel's symbol has in it, for each format that is multiplied on tensor cores.
FORMATS = {
    "bf16": "BF16Reader",
    "int8": "Int8Strip",
    "int4": "Int4Strip",
    "mxfp4": "Mxfp4Strip",
    "fp8": "Fp8ByShifts",
    "int4_grouped": "Int4GroupedLayout",
}
WEIGHTS_PER_MMA = 8  # A thread's share of a 16 by 16 tile.


def disassemble(path: Path) -> str:
    ensure = [str(ROOT / "tools/env/ensure.sh"), "disassembler"]
    programs = Path(subprocess.check_output(ensure, text=True).strip()) / "bin"
    environment = os.environ | {"NVDISASM_PATH": str(programs)}
    return subprocess.check_output(
        [programs / "cuobjdump", "-sass", path], env=environment, text=True
    )


def kernels(listing: str) -> Iterator[tuple[str, str, dict[int, str]]]:
    """Each kernel's architecture, its symbol, and its instructions by address."""
    for section in listing.split("code for ")[1:]:
        for function in section.split("Function : ")[1:]:
            lines = re.findall(r"^\s+/\*([0-9a-f]+)\*/\s+(.*?);", function, re.MULTILINE)
            code = {int(address, 16): text for address, text in lines}
            yield section.split()[0], function.split()[0], code


def instructions_per_weight(code: dict[int, str]) -> float:
    loops = [
        [code[address] for address in code if int(jump[1], 16) <= address <= end]
        for end, text in code.items()
        if (jump := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text))
    ]
    loop = min((loop for loop in loops if any("HMMA" in text for text in loop)), key=len)
    return len(loop) / (WEIGHTS_PER_MMA * sum("HMMA" in text for text in loop))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("object", type=Path, nargs="?", help="direct_product.cu.cc, compiled")
    path = parser.parse_args().object
    if path is None:
        build = ["./bazelw", "build", "--config=cuda", "//backends/cuda:kernels_objects"]
        subprocess.run(build, cwd=ROOT, check=True)
        path = ROOT / OBJECT
    found = list(kernels(disassemble(path)))
    architectures = sorted({architecture for architecture, _, _ in found})
    print(f"{'instructions a weight':24}" + "".join(f"{name:>8}" for name in architectures))
    for name, mark in FORMATS.items():
        counts = {
            architecture: instructions_per_weight(code)
            for architecture, symbol, code in found
            if mark in symbol
        }
        print(f"{name:24}" + "".join(f"{counts[each]:8.1f}" for each in architectures))


if __name__ == "__main__":
    main()
