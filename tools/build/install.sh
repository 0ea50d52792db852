#!/usr/bin/env bash
# Copies the program, library, public headers and CMake package to a prefix.   usage: install.sh ENV BAZEL_BIN PREFIX
set -euo pipefail

env=$1
built=$2
prefix=$3
PATH=$env/bin:$PATH

# Installs a binary with the environment's libraries that it links, and has it find them by a relative path. cuDNN and
# cuBLAS are opened at first use: from $LD_LIBRARY_PATH, the environment or the system.
install_binary() {
  install -D --strip --strip-program=x86_64-conda-linux-gnu-strip "$1" "$2"
  patchelf --set-rpath "\$ORIGIN/../lib/mezzo:$env/lib" "$2"
  ldd "$1" | grep -o "$env/lib/[^ ]*" | while read -r library; do
    install -D --mode=644 --target-directory="$prefix/lib/mezzo" "$library"
    patchelf --set-rpath "\$ORIGIN" "$prefix/lib/mezzo/${library##*/}"
  done
}

install_header() {
  install -D --mode=644 "$1" "$prefix/include/mezzo/$1"
  for included in $(sed -n 's|^#include "mezzo/\(.*\)"|\1|p' "$1"); do
    [[ -v seen[$included] ]] || { seen[$included]=1 && install_header "$included"; }
  done
}

declare -A seen
install_binary "$built/tools/cli/mezzo" "$prefix/bin/mezzo"
install_binary "$built/libmezzo.so" "$prefix/lib/libmezzo.so"
install_header testing.h
install -D --mode=644 tools/build/mezzo-config.cmake "$prefix/lib/cmake/mezzo/mezzo-config.cmake"
install -D --mode=644 LICENSE "$prefix/share/doc/mezzo/LICENSE"
install -D --mode=644 framework/data/sample/LICENSE "$prefix/share/doc/mezzo/LICENSE.fashion-mnist"
echo "Installed $prefix/bin/mezzo" >&2
