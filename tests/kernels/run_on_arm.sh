#!/usr/bin/env bash
# Usage: tests/kernels/run_on_arm.sh [--sve]
# Builds kernels_test.cc for aarch64 and runs it under qemu-user. One plain NEON build runs on CPUs
# with no dot product, with one, and with bf16 and matrix products too. With --sve, a build for SVE2
# then runs at several widths.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
source tests/kernels/cross.sh

# Usage: build NAME ARCHITECTURE
build() {
  printf '%s\n' formats/{.,gguf}/*.cc moe/{kernels,formats,simd}/*.cc moe/weights/array_view.cc \
    tests/kernels/kernels_test.cc | compile "$1" "$2"
  aarch64-linux-gnu-g++ -static "$work/$1"/*.o -o "$work/$1/test"
}

# Usage: run NAME CPU...
run() {
  printf '%s\n' "${@:2}" | xargs -t -P "$(nproc)" -I{} qemu-aarch64 -cpu {} "$work/$1/test"
}

build neon armv8-a
run neon max neoverse-n1 cortex-a53

[[ ${1:-} == --sve ]] || exit 0
build sve armv9-a+sve2-aes
run sve max,sve-default-vector-length={16,32,64}
