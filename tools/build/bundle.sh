# Copies binaries with the libraries that they link. Whoever sources this sets `env`, the folders `private` and
# `licences`, and `search`, the binaries' run path.

PATH=$env/bin:$PATH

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

install_own_licences() {
  install -D --mode=644 LICENSE "$licences/LICENSE"
  install -D --mode=644 framework/data/sample/LICENSE "$licences/LICENSE.fashion-mnist"
  install_licence_of "$env/lib/libprotobuf.a"
}
