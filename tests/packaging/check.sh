#!/usr/bin/env bash
# Uses the archive and the committed sources as a user would, with the system's compiler.   usage: check.sh ENV ARCHIVE BAZEL_BIN
set -euo pipefail

env=$1
archive=$2
source=$PWD
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT

fail() {
  echo "$1" >&2
  exit 1
}
as_user() { env -i HOME="$work" PATH=/usr/bin:/bin "$@"; }

# That example trains for a quarter of an hour, so it is stopped after the second figure of its first row.
learns_at_first() {
  local row
  exec 3< <(exec env -i HOME="$work" "$1")
  read -r <&3 && read -r -n 40 row <&3 && kill $! && awk '{ exit !($3 < $2) }' <<<"$row"
}

tar --extract --file "$archive" --directory "$work"
prefix=$work/elsewhere
mv "$work/mezzo" "$prefix"
library=$prefix/lib/libmezzo.so
cp -r examples/embed "$work"
sed -n '/^```cpp$/,/^```$/{/^```/!p}' README.md >"$work/readme.cc"
sed -n '/^```cpp$/,/^```$/{/^```$/q;/^```/!p}' docs/training.md >"$work/training.cc"
cd "$work"

echo "== The library"
(($(stat --format=%s "$library") < 50000000)) || fail "it is over 50 MB"
nm --dynamic --defined-only "$library" | awk '{ print $3 }' >exports
! grep -v '^_Z[A-Z]*N[K]\?5mezzo' exports || fail "it exports those symbols of others"
objdump --dynamic-syms "$library" >symbols
! grep -E 'GLIBCXX_3\.4\.(3[1-9]|[4-9][0-9])|CXXABI_1\.3\.(1[4-9])' symbols || fail "those are newer than GCC 12"
for binary in "$library" "$prefix/bin/mezzo"; do
  as_user ldd "$binary" >needs
  ! grep -E "$env|$source|not found" needs || fail "$binary needs those"
done

version=$(as_user "$prefix/bin/mezzo" --version)
version=${version#mezzo }
[[ $(objdump -p "$library") == *SONAME*" libmezzo.so.${version%.*}"$'\n'* ]] || fail "its soname is not that of $version"

echo "== The program"
as_user "$prefix/bin/mezzo" train --epochs 1
! grep -w jpeg_read_header symbols || fail "it would bind to a host's libjpeg"

echo "== CMake"
as_user "$env/bin/cmake" -S embed -B build -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
as_user "$env/bin/cmake" --build build >/dev/null
as_user build/embed

echo "== pkg-config, with the manual's programs"
read -ra flags < <(PKG_CONFIG_PATH=$prefix/lib/pkgconfig "$env/bin/pkg-config" --cflags --libs mezzo)
for program in readme training; do
  as_user g++ -Wall -Werror $program.cc -o $program "${flags[@]}"
  as_user ./$program
done

echo "== The last release's examples and the programs in its docs, unchanged"
release=f6f1410
mkdir "$release"
git -C "$source" archive "$release" examples README.md docs/training.md | tar --extract --directory "$release"
for page in README docs/training; do
  sed -n '/^```cpp$/,/^```$/{/^```$/q;/^```/!p}' "$release/$page.md" >"$release/examples/${page#*/}.cc"
done
gtest=(-isystem "$env/include" "$env"/lib/libgtest{_main,}.so "$env/lib/libstdc++.so.6" "-Wl,-rpath,$env/lib")
for program in "$release"/examples/{*.cc,*/main.cc}; do
  more=()
  [[ $program != *_test.cc ]] || more=("${gtest[@]}")
  (($(jobs -r | wc -l) < $(nproc))) || wait -n
  as_user g++ -Wall -Werror "$program" -o "$program.out" "${flags[@]}" "${more[@]}" &
done
wait
for program in "$release"/examples/{*.cc,*/main.cc}; do
  echo "$program"
  [[ -x $program.out ]] || fail "$program does not build"
  case ${program#*/examples/} in
    classify.cc | fine_tune.cc | gpt2.cc | own_run.cc | t5/main.cc) ;; # These need files.
    why_mixed_precision.cc) learns_at_first "$program.out" || fail "$program does not learn" ;;
    *) as_user "$program.out" >output || fail "$program failed: $(cat output)" ;;
  esac
done

echo "== A host with its own Eigen and protobuf"
as_user g++ "$source/tests/packaging/host.cc" -o host "${flags[@]}" -isystem "$env/include/eigen3" -isystem "$env/include" \
  "$env/lib/libprotobuf.so" "$env/lib/libstdc++.so.6" -Wl,-rpath,"$env/lib"
as_user ./host

echo "== An installation, with the libraries that it opens at first use"
(cd "$source" && tools/build/install.sh "$env" "$3" "$work/installed" "$env/lib")
read -ra flags < <(PKG_CONFIG_PATH=$work/installed/lib/pkgconfig "$env/bin/pkg-config" --cflags --libs mezzo)
as_user g++ "$source/tests/packaging/late_libraries.cc" -o late "${flags[@]}"
shopt -s nullglob
as_user ./late "$source/tests/framework/pictures" "$env"/lib/lib{nccl,mpi,curl,archive}.so.{[0-9],[0-9][0-9]}

echo "== Bazel"
cat >embed/WORKSPACE <<END
load("@bazel_tools//tools/build_defs/repo:git.bzl", "git_repository")
git_repository(name = "mezzo", remote = "file://$source", commit = "$(git -C "$source" rev-parse HEAD)")
load("@mezzo//tools/build:repositories.bzl", "mezzo_repositories")
mezzo_repositories(cuda = False, offline = True)
END
echo 'cc_binary(name = "embed", srcs = ["main.cc"], copts = ["-std=c++20"], deps = ["@mezzo//:mezzo"])' >embed/BUILD
cd embed
# Unoptimised but for the matmuls, it builds in half the time. The environment may lie under /tmp, which Bazel's
# sandbox would hide.
env -u MAKEFLAGS JAVA_HOME="$env/lib/jvm" CC=/usr/bin/gcc "$env/bin/bazel-real" --batch \
  --output_user_root="$env/share/bazel" --output_base="$work/bazel" run --noenable_bzlmod --noshow_progress \
  --noincompatible_sandbox_hermetic_tmp '--per_file_copt=.*,-ops/matmul@-O0' :embed </dev/null
