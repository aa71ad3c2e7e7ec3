#!/usr/bin/env bash
# Builds kernels_test.cc for aarch64 and runs it under qemu-user: NEON, and SVE2 at several vector
# widths. Needs Debian's g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/include"
ln -s "$(tools/env/ensure.sh deps)/include/hwy" "$work/include/"

# Highway's library is not packaged for Arm, so each build has one target, from headers alone.
build() {
  mkdir "$work/$1"
  printf '%s\n' tests/kernels/kernels_test.cc {backends/highway/kernels,moe/formats,moe/simd}/*.cc |
    xargs -P "$(nproc)" -I{} sh -c 'exec "$@" -c {} -o "$0/$(basename {}).o"' "$work/$1" \
      aarch64-linux-gnu-g++ -std=c++20 -O1 -DNDEBUG -ffp-contract=off -march="$2" \
      -DHWY_COMPILE_ONLY_STATIC -I. -isystem "$work/include"
  aarch64-linux-gnu-g++ -static "$work/$1"/*.o -o "$work/$1/test"
}

build neon armv8.2-a+crypto+dotprod
qemu-aarch64 -cpu max "$work/neon/test"

build sve armv9-a+sve2-aes
for bytes in 16 32 64; do
  qemu-aarch64 -cpu "max,sve-default-vector-length=$bytes" "$work/sve/test"
done
