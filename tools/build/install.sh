#!/usr/bin/env bash
# Copies the program, library, public headers and build files to a prefix, which can then be moved.
# usage: install.sh ENV BAZEL_BIN PREFIX [FOLDER]
# Some libraries are opened at first use: from $LD_LIBRARY_PATH, then FOLDER, then the system.
set -euo pipefail

env=$1
built=$2
prefix=$3
private=$prefix/lib/mezzo
licences=$prefix/share/doc/mezzo
search=\$ORIGIN/../lib/mezzo${4:+:$4}
source tools/build/bundle.sh
version=$(sed -n 's/^#define MEZZO_VERSION "\(.*\)"/\1/p' framework/runtime/version.h)
soname=libmezzo.so.${version%.*}

install_header() {
  install -D --mode=644 "$1" "$prefix/include/mezzo/$1"
  for included in $(sed -n 's|^#include "mezzo/\(.*\)"|\1|p' "$1"); do
    [[ -v seen[$included] ]] || { seen[$included]=1 && install_header "$included"; }
  done
}

declare -A seen
install_own_licences
install_binary "$built/tools/cli/mezzo" "$prefix/bin/mezzo"
install_binary "$built/$soname" "$prefix/lib/$soname"
rename_libjpeg "$prefix/bin/mezzo" "$prefix/lib/$soname"
# Those of FOLDER may need a newer C++ runtime than the system's; see environment.sh.
rm -rf "$private/runtime" && mkdir "$private/runtime"
for library in "$env"/runtime/*; do
  [[ -z ${4:-} || ! -e $library ]] || ln --symbolic "../${library##*/}" "$private/runtime/"
done
ln --symbolic --force "$soname" "$prefix/lib/libmezzo.so"
install_header testing.h
install_header models.h
install -D --mode=644 vision/run_config.proto "$licences/run_config.proto"
for file in cmake/mezzo/mezzo-config.cmake cmake/mezzo/mezzo-config-version.cmake pkgconfig/mezzo.pc; do
  sed "s/@VERSION@/$version/; s/@SONAME@/$soname/" "tools/build/${file##*/}" | install -D --mode=644 /dev/stdin "$prefix/lib/$file"
done
