#!/usr/bin/env bash
# Usage: run_all_on_arm.sh [QEMU_CPU]
# Builds the command, the strategy matrix and the golden cases for aarch64 with plain NEON, and runs
# them under qemu-user. It takes too long for CI. Abseil comes from conda-forge, and JsonCpp and
# GoogleTest from Debian's arm64 packages; none is installed.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
source tests/kernels/cross.sh
export QEMU_CPU=${1:-max} QEMU_LD_PREFIX=/usr/aarch64-linux-gnu

micromamba create --quiet --yes --prefix "$work/conda" --platform linux-aarch64 \
  --override-channels --channel conda-forge libabseil=20260107
mkdir -p "$work/apt/lists/partial"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
  -o Dir::State::Lists="$work/apt/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$work/apt")
(cd "$work/apt" && "${apt[@]}" update && "${apt[@]}" download libjsoncpp-dev libjsoncpp25 libg{test,mock}-dev)
for package in "$work"/apt/*.deb; do dpkg --extract "$package" "$work/debian"; done
debian=$work/debian/usr/lib/aarch64-linux-gnu
includes=()
for folder in "$work"/{conda/include,debian/usr/include{,/jsoncpp}} \
  "$(tools/env/ensure.sh deps)/include/eigen3" "$(tools/env/ensure.sh cli)/include"; do
  includes+=(-isystem "$folder")
done
./bazelw build //moe/plugin:interface_version

# Usage: build TARGET [LINKER FLAG...]. The program is $work/NAME, after the target's name.
build() {
  local sources objects needed="deps($1)"
  # A test may have the command among its data.
  [[ $1 == //tools:moe ]] || needed+=" except //tools/cli:main.cc"
  mapfile -t sources < <(./bazelw cquery --output=files "filter('^//.*\.cc\$', $needed)" | sort -u)
  sources+=(bazel-bin/moe/plugin/interface_version.cc)
  printf '%s\n' "${sources[@]}" | sed -n '/_test\.cc$/p' | compile neon armv8-a "${includes[@]}" -O0
  printf '%s\n' "${sources[@]}" | compile neon armv8-a "${includes[@]}"
  objects=("${sources[@]//\//_}")
  (cd "$work/neon" && aarch64-linux-gnu-g++ "${objects[@]/%/.o}" -o "$work/${1##*:}" "${@:2}" \
    -Wl,--as-needed,--allow-shlib-undefined,-rpath,"$work/conda/lib:$debian",--disable-new-dtags \
    "$work"/conda/lib/libabsl_*.so "$debian/libjsoncpp.so")
}

build //tools:moe
build //tests/layer:matrix_test "$debian"/lib{gmock_main,gmock,gtest}.a
build //tests/pretrained:golden_test "$debian"/lib{gmock_main,gmock,gtest}.a

export TEST_TMPDIR=$work/ MOE_TEST_COMMAND=$work/command
printf '#!/bin/sh\nexec qemu-aarch64 "%s/moe" "$@"\n' "$work" >"$MOE_TEST_COMMAND"
chmod +x "$MOE_TEST_COMMAND"
"$MOE_TEST_COMMAND" train --steps 5 --batch 2 --save "$work/run"
"$MOE_TEST_COMMAND" quantize "$work/run" --weights int4 --output "$work/small"
"$MOE_TEST_COMMAND" bench --model "$work/small" --tokens 8 --seconds 0
qemu-aarch64 "$work/golden_test" --gtest_brief=1
seq 0 $(($(nproc) - 1)) | GTEST_TOTAL_SHARDS=$(nproc) xargs -P 0 -I{} \
  env GTEST_SHARD_INDEX={} qemu-aarch64 "$work/matrix_test" --gtest_brief=1
