"""Builds the extension with Bazel, and puts it and its libraries in the wheel.

With MOEKIT_CUDA=1 it has the CUDA backend.
"""

import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

EXTENSION = "_core.abi3.so"
PLUGIN_PACKAGE, PLUGIN = "integrations/llama_cpp", "libggml-moekit.so"
# Not the C and C++ runtimes: a process has only one of each, and Python has chosen them.
CARRIED = ("libabsl_", "libhwy", "libjsoncpp")
# The packages whose code is in the wheel, by environment.
LICENSED = {
    "cli": ("cli11",),
    "deps": ("eigen", "jsoncpp", "libabseil", "libhwy"),
    "python": ("nanobind",),
}
CUDA_LICENSED = {"cuda": ("cuda-cccl_linux-64", "cuda-cudart-static_linux-64", "cutlass")}
# The first glibc whose systems have the C++ runtime of GCC 12. A test asks auditwheel.
MANYLINUX = (2, 35)


def platform_tag() -> str:
    glibc = tuple(int(part) for part in platform.libc_ver()[1].split(".")[:2])
    # An older system may have a newer runtime, as with conda, and must accept its own build.
    system = "manylinux_{}_{}".format(*MANYLINUX) if glibc >= MANYLINUX else "linux"
    return f"{system}_{platform.machine()}"


def wants_cuda() -> bool:
    value = os.environ.get("MOEKIT_CUDA") or "0"
    if value not in ("0", "1"):
        raise ValueError(f"MOEKIT_CUDA is {value!r}, but must be 0 or 1")
    return value == "1"


class BazelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("moekit has no editable install: use `pip install .`")
        flags = ["--config=cuda"] if wants_cuda() else []
        self.staging = Path(tempfile.mkdtemp())
        built = Path(self.root, "bazel-bin/python", EXTENSION)
        # pip builds in a temporary clone, for which no server or outputs should stay behind.
        first_build = not Path(self.root, "bazel-bin").is_symlink()
        try:
            targets = f"//python:{EXTENSION}", f"//{PLUGIN_PACKAGE}:{PLUGIN}"
            self.run("./bazelw", "build", *flags, *targets)
            self.bundle(built)
            plugin = Path(self.root, "bazel-bin", PLUGIN_PACKAGE, PLUGIN)
            self.copy(plugin, self.staging / PLUGIN, "$ORIGIN")
        finally:
            if first_build:
                self.run("./bazelw", "clean", "--expunge")
        build_data["force_include"][str(self.staging)] = "moekit"
        build_data["force_include"].update(self.licenses())
        build_data["pure_python"] = False
        build_data["tag"] = f"cp312-abi3-{platform_tag()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.staging)

    def bundle(self, extension: Path) -> None:
        self.copy(extension, self.staging / EXTENSION, "$ORIGIN/lib")
        for line in self.run("ldd", extension).splitlines():
            name, _, place = line.strip().partition(" => ")
            if name.startswith(CARRIED):
                self.copy(Path(place.rpartition(" (")[0]), self.staging / "lib" / name, "$ORIGIN")

    def licenses(self) -> Iterator[tuple[str, str]]:
        """Each folder of texts, with its place in the wheel."""
        for environment, packages in (LICENSED | (CUDA_LICENSED if wants_cuda() else {})).items():
            prefix = self.prefix(environment)
            for package in packages:
                texts = prefix / "licenses" / package
                if not texts.is_dir():
                    raise RuntimeError(f"{texts} is missing: delete {prefix}, and build again")
                yield str(texts), f"moekit-{self.metadata.version}.dist-info/licenses/{package}"

    def copy(self, source: Path, target: Path, search_path: str) -> None:
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)
        patchelf = self.prefix("python") / "bin/patchelf"
        self.run(patchelf, "--force-rpath", "--set-rpath", search_path, target)

    def prefix(self, environment: str) -> Path:
        return Path(self.run("tools/env/ensure.sh", environment).strip())

    def run(self, *command: str | Path) -> str:
        return subprocess.check_output(command, cwd=self.root, text=True)
