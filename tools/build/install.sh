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
PATH=$env/bin:$PATH
version=$(sed -n 's/^#define MEZZO_VERSION "\(.*\)"/\1/p' framework/runtime/version.h)
soname=libmezzo.so.${version%.*}

install_licence_of() {
  local record package
  record=$(grep --files-with-matches "\"lib/$(basename "$(realpath "$1")")\"" "$env"/conda-meta/*.json | head -n 1)
  package=$(python -c 'import json, sys; print(json.load(sys.stdin)["extracted_package_dir"])' <"$record")
  if [[ -d $package/info/licenses ]]; then cp -rT "$package/info/licenses" "$licences/$(basename "$record" .json)"; fi
}

# With the environment's libraries that it links, which it then finds by a relative path.
install_binary() {
  install -D --strip --strip-program=x86_64-conda-linux-gnu-strip "$1" "$2"
  patchelf --set-rpath "$search" "$2"
  ldd "$1" | grep -o "$env/lib/[^ ]*" | while read -r library; do
    install -D --mode=644 --strip --strip-program=x86_64-conda-linux-gnu-strip --target-directory="$private" "$library"
    patchelf --set-rpath "\$ORIGIN" "$private/${library##*/}"
    install_licence_of "$library"
  done
}

# Hosts often load an older libjpeg of the same name, which lacks the 12-bit and 16-bit calls.
rename_libjpeg() {
  local names=$private/jpeg.names
  mv "$private/libjpeg.so.8" "$private/libmezzo_jpeg.so"
  x86_64-conda-linux-gnu-nm --dynamic --defined-only --without-symbol-versions "$private/libmezzo_jpeg.so" |
    awk '$2 != "A" { print $3, "mezzo_" $3 }' >"$names"
  patchelf --set-soname libmezzo_jpeg.so "$private/libmezzo_jpeg.so"
  for file in "$@" "$private/libmezzo_jpeg.so"; do
    patchelf --replace-needed libjpeg.so.8 libmezzo_jpeg.so "$file"
    patchelf --rename-dynamic-symbols "$names" "$file"
  done
  rm "$names"
}

install_header() {
  install -D --mode=644 "$1" "$prefix/include/mezzo/$1"
  for included in $(sed -n 's|^#include "mezzo/\(.*\)"|\1|p' "$1"); do
    [[ -v seen[$included] ]] || { seen[$included]=1 && install_header "$included"; }
  done
}

declare -A seen
install -D --mode=644 LICENSE "$licences/LICENSE"
install -D --mode=644 framework/data/sample/LICENSE "$licences/LICENSE.fashion-mnist"
install_binary "$built/tools/cli/mezzo" "$prefix/bin/mezzo"
install_binary "$built/$soname" "$prefix/lib/$soname"
rename_libjpeg "$prefix/bin/mezzo" "$prefix/lib/$soname"
# Those of FOLDER may need a newer C++ runtime than the system's; see environment.sh.
rm -rf "$private/runtime" && mkdir "$private/runtime"
for library in "$env"/runtime/*; do
  [[ -z ${4:-} || ! -e $library ]] || ln --symbolic "../${library##*/}" "$private/runtime/"
done
ln --symbolic --force "$soname" "$prefix/lib/libmezzo.so"
install_licence_of "$env/lib/libprotobuf.a"
install_header testing.h
install_header models.h
install -D --mode=644 vision/run_config.proto "$licences/run_config.proto"
for file in cmake/mezzo/mezzo-config.cmake cmake/mezzo/mezzo-config-version.cmake pkgconfig/mezzo.pc; do
  sed "s/@VERSION@/$version/; s/@SONAME@/$soname/" "tools/build/${file##*/}" | install -D --mode=644 /dev/stdin "$prefix/lib/$file"
done
