#!/usr/bin/env bash
# Runs the formatters, linters and type checks.   usage: lint.sh fix LINTERS, or check LINTERS ENV BAZEL_BIN CUDA(0|1)
set -euo pipefail

mode=$1
PATH=$2/bin:$PATH
env=${3:-}
generated=${4:-}
cuda=${5:-}

folders=(examples framework models ops python tests tools vision)
mapfile -t cpp < <(find ./*.h "${folders[@]}" -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh' -o -name '*.proto')
mapfile -t starlark < <(find BUILD.bazel WORKSPACE "${folders[@]}" -name '*.bazel' -o -name '*.bzl' -o -name WORKSPACE)

# Bazel 7 has the C++ providers built in, and a BUILD file needs no docstring.
warnings=-warnings=-module-docstring,-native-cc-common,-native-cc-info

if [[ $mode == fix ]]; then
  clang-format -i "${cpp[@]}"
  buildifier -lint=fix "$warnings" "${starlark[@]}"
  ruff format --quiet "${folders[@]}"
  exit
fi

clang-format --dry-run --Werror "${cpp[@]}"
buildifier -mode=check -lint=warn "$warnings" "${starlark[@]}"
ruff format --check --quiet "${folders[@]}"
ruff check --quiet "${folders[@]}"
mypy --no-error-summary examples python tools

# Headers are reached under mezzo/, as Bazel arranges it.
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
mkdir "$scratch/source" "$scratch/generated"
ln -s "$PWD" "$scratch/source/mezzo"
ln -s "$generated" "$scratch/generated/mezzo"
wheels=$env/lib/python3.12/site-packages
flags=(-std=c++20 -march=x86-64-v3 --target=x86_64-conda-linux-gnu "--gcc-toolchain=$env"
  "--sysroot=$env/x86_64-conda-linux-gnu/sysroot" "-DMEZZO_WITH_CUDA=$cuda" "-I$scratch/source"
  -isystem "$scratch/generated" -isystem "$env/include" -isystem "$env/include/eigen3"
  -isystem "$env/targets/x86_64-linux/include" -isystem "$wheels/include" -isystem "$wheels/nvidia/cu13/include"
  -isystem "$wheels/nanobind/include" -isystem "$env/include/python3.12")

# Nearly every file reads these, which takes longer than checking most of them.
printf '#include <%s>\n' algorithm array chrono cmath filesystem fstream functional iostream map memory mutex numeric \
  optional random ranges set span string vector fmt/format.h fmt/ranges.h >"$scratch/common.h"
clang++-22 "${flags[@]}" -x c++-header -fpch-instantiate-templates "$scratch/common.h" -o "$scratch/common.pch"
flags+=(-include-pch "$scratch/common.pch")

# Kernels (.cu) are held to nvcc's warnings, as errors, when they are built.
without_cuda=()
[[ $cuda == 1 ]] || without_cuda=(! -name '*_cuda.cc')
# A library's folder is checked as one file, as it is compiled. Programs are checked one by one.
while read -r file; do
  case $file in
    examples/* | tests/ecosystem/* | tests/packaging/* | tools/build/*) unit=$file ;;
    framework/* | ops/*) unit=$(cut -d/ -f1-2 <<<"$file").cc ;;
    *) unit=${file%/*}.cc ;;
  esac
  { echo "#line 1 \"$PWD/$file\"" && cat "$file"; } >>"$scratch/${unit//\//-}"
done < <(find "${folders[@]}" -name '*.cc' "${without_cuda[@]}" | LC_ALL=C sort)
find "$scratch" -maxdepth 1 -name '*.cc' -printf '%s %p\n' | sort -rn | cut -d' ' -f2- |
  xargs -P "$(nproc)" -I{} clang-tidy --quiet --config-file=.clang-tidy {} -- "${flags[@]}" -iquote . -iquote examples/custom_op -iquote examples/t5 2>&1 |
  awk -F: -v OFS=: -v scratch="$scratch" '
    # Name the file and line that a finding came from.
    index($1, scratch) == 1 && $1 ~ /\.cc$/ {
      for (n = 1; n < $2 && (getline text <$1) > 0; n++) if (text ~ /^#line 1 /) { file = text; start = n }
      close($1); $1 = substr(file, 10, length(file) - 10); $2 -= start
    }
    !/warnings? generated\.$/'
