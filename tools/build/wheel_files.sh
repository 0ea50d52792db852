#!/usr/bin/env bash
# Copies what the wheel holds beside python/mezzo into a folder.   usage: wheel_files.sh ENV BAZEL_BIN FOLDER
set -euo pipefail

env=$1
private=$3/lib
licences=$3/licences
# NVIDIA's wheels lie beside this one, so it opens the same files as PyTorch. The last is where pip puts Open MPI.
search=$(printf '$ORIGIN/%s:' lib ../nvidia/{cu13,cudnn,nccl}/lib)\$ORIGIN/../../..
source tools/build/bundle.sh

install_own_licences
install -D --mode=644 "$env"/lib/python3.12/site-packages/nanobind-*/licenses/LICENSE "$licences/LICENSE.nanobind"
install_binary "$2/python/_native.abi3.so" "$3/_native.abi3.so"
rename_libjpeg "$3/_native.abi3.so"
[[ ! -e $env/bin/nvcc ]] || touch "$3/.cuda"
