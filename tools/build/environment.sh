#!/usr/bin/env bash
# Creates a conda environment.   usage: environment.sh FILE.yml PREFIX CUDA(0|1)
set -euo pipefail

list=$1
prefix=$2
cuda=$3
cache=$(dirname "$prefix")
mkdir -p "$cache"

driver=$(grep --only-matching --max-count=1 -E ' [0-9]{3}\.' /proc/driver/nvidia/version 2>/dev/null | tr -d ' .' || true)
if [[ $cuda == 1 && -n $driver ]] && ((driver < 580)); then
  echo "NVIDIA's driver is version $driver, and the GPU needs 580 or newer (CUDA 13). Until then Mezzo runs on the CPU." >&2
fi

# The libraries that Mezzo opens at first use need the environment's C++ runtime, and a program that has started with an
# older one cannot load them. So programs look in this folder first, which is empty unless the system's is older.
offer_runtime() {
  local ours theirs
  ours=$(basename "$(realpath "$prefix/lib/libstdc++.so.6")")
  theirs=$(PATH=$PATH:/sbin:/usr/sbin ldconfig -p | awk '/libstdc\+\+\.so\.6 .*x86-64/ && !seen++ { print $NF }')
  theirs=$(basename "$(realpath "${theirs:-libstdc++.so.6}")")
  mkdir -p "$prefix/runtime"
  for library in libstdc++.so.6 libgcc_s.so.1; do
    if printf '%s\n' "$ours" "$theirs" | sort --version-sort --check=quiet; then
      rm -f "$prefix/runtime/$library"
    else
      ln -sf "../lib/$library" "$prefix/runtime/$library"
    fi
  done
}
[[ -e $prefix/.complete ]] && offer_runtime && exit 0

# Builds that start together must not both fill one prefix, or the cache of packages.
exec 9>"$cache/install.lock"
flock 9
[[ -e $prefix/.complete ]] && exit 0

download_micromamba() {
  local url=https://github.com/mamba-org/micromamba-releases/releases/download/2.3.3-0/micromamba-linux-64
  local sha256=9496f94a8b78c536573c93d946ec9bba74bd9ff79ee55aaa4b546e30db8f511b
  curl --fail --location --silent --show-error --output "$cache/micromamba.part" "$url"
  echo "$sha256  $cache/micromamba.part" | sha256sum --check --quiet
  install "$cache/micromamba.part" "$cache/micromamba"
  rm "$cache/micromamba.part"
}

if ! installer=$(PATH=$PATH:$cache command -v micromamba mamba conda | head -n 1) || [[ -z $installer ]]; then
  download_micromamba
  installer=$cache/micromamba
fi

if [[ $cuda == 1 ]]; then cat "$list"; else grep -v '# cuda$' "$list"; fi >"$prefix.yml"

echo "Installing the packages of $list into $prefix (once)" >&2
rm -rf "$prefix"
export MAMBA_ROOT_PREFIX=${MAMBA_ROOT_PREFIX:-$cache/mamba}
# The solver must not go by this machine's driver, and pip must neither see nor touch the user's own packages.
export CONDA_OVERRIDE_CUDA="" PYTHONNOUSERSITE=1 PIP_USER=0
unset PYTHONPATH PYTHONHOME PIP_TARGET PIP_PREFIX PIP_REQUIRE_VIRTUALENV
quiet=(--quiet)
[[ ! -t 2 ]] || quiet=()
"$installer" env create --yes "${quiet[@]}" --prefix "$prefix" --file "$prefix.yml" >&2
[[ $cuda == 0 ]] || ln -sf python3.12/site-packages/nvidia/cu13/lib/lib{cupti,cublas,cublasLt}.so.13 "$prefix/lib/"
offer_runtime
touch "$prefix/.complete"
