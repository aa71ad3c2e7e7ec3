#!/usr/bin/env bash
# Usage: ensure.sh NAME. Prints the prefix of the conda-forge environment that NAME.lock pins,
# and creates it first if need be. Lock lines read "name=version=build  # sha256".
set -euo pipefail
lock=$(dirname "${BASH_SOURCE[0]}")/$1.lock
cache=${MOE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/moekit}
prefix=$cache/$1-$(sha256sum <"$lock" | cut -c1-12)

fail() {
  echo "moekit: $1" >&2
  exit 1
}

create() {
  local installer specs spec sha
  installer=$(type -P micromamba || type -P mamba || type -P conda ||
    echo "${MAMBA_EXE:-${CONDA_EXE:-}}")
  [[ -n $installer ]] || fail "install micromamba, mamba or conda first"
  echo "moekit: creating $prefix" >&2
  rm -rf "$prefix"
  mapfile -t specs < <(awk '{print $1}' "$lock")
  "$installer" create -y -p "$prefix" --override-channels -c conda-forge "${specs[@]}" \
    >"$prefix.log" 2>&1 || fail "$installer failed; see $prefix.log"
  while read -r spec _ sha; do
    grep -q "$sha" "$prefix/conda-meta/${spec//=/-}.json" || fail "checksum mismatch for $spec"
  done <"$lock"
  keep_licenses
  touch "$prefix/.complete"
}

# The packages' licence texts are not installed, and the installer's cache may be cleaned.
keep_licenses() {
  local record texts
  mkdir "$prefix/licenses"
  for record in "$prefix"/conda-meta/*.json; do
    texts=$(sed -nE 's/^ *"extracted_package_dir": "(.*)",?$/\1/p' "$record")/info/licenses
    [[ ! -d $texts ]] || cp -r "$texts" "$prefix/licenses/$(basename "${record%-*-*}")"
  done
}

mkdir -p "$cache"
exec 9>"$prefix.flock"
flock 9
[[ -e $prefix/.complete ]] || create
echo "$prefix"
