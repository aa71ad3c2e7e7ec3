# Cross-compiling for aarch64, in a temporary folder $work. To be sourced from the repository's root.
# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/include"
ln -s "$(tools/env/ensure.sh deps)/include/hwy" "$work/include/"

# Usage: compile FOLDER ARCHITECTURE [FLAG...] <SOURCES. Skips those that it has compiled before.
# This version of Highway is not packaged for Arm, so each build has one target, from headers alone.
compile() {
  mkdir -p "$work/$1"
  xargs -P "$(nproc)" -I{} bash -c 'object=$0/${1//\//_}.o; [[ -e $object ]] || exec "${@:2}" -c "$1" -o "$object"' \
    "$work/$1" {} aarch64-linux-gnu-g++ -std=c++20 -O1 -DNDEBUG -ffp-contract=off -march="$2" \
    -DHWY_COMPILE_ONLY_STATIC -I. -isystem "$work/include" "${@:3}"
}
