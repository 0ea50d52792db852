#!/usr/bin/env bash
# Installs the wheel outside the checkout, as a user would, and tests it.   usage: check.sh ENV WHEEL
set -euo pipefail

env=$1
wheel=$(realpath "$2")
tests=$PWD/tests/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
install() { venv/bin/pip install --quiet --no-compile --disable-pip-version-check "$@"; }
as_user() { env -i HOME="$work" PATH="$work/venv/bin:/usr/bin:/bin" "$@"; }

echo "== With no PyTorch"
"$env/bin/python" -m venv venv
install --no-deps "$wheel" numpy
extension=$(echo venv/lib/python*/site-packages/mezzo/_native.abi3.so)
! as_user ldd "$extension" | grep -E "$env|not found" || exit 1
! objdump --dynamic-syms "$extension" | grep -E 'GLIBCXX_3\.4\.(3[1-9]|[4-9][0-9])|CXXABI_1\.3\.(1[4-9])' || exit 1
as_user python -c 'import mezzo; mezzo.testing.assert_fp16_safe'
as_user mezzo train --epochs 1

echo "== With PyTorch"
install "$wheel" torch pytest
as_user MPIRUN="$env/bin/mpirun" python -m pytest -q -p no:cacheprovider "$tests"
