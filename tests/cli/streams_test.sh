#!/usr/bin/env bash
# The program with standard streams that fail.   usage: streams_test.sh MEZZO
set -euo pipefail

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
train=("$1" train --json --device cpu --image-size 4 --batch-size 1000)
fail() {
  echo "FAILED: $1"
  exit 1
}
expect_exit() { [[ $code == "$1" ]] || fail "$2: exit code $code, not $1"; }

code=0 && "${train[@]}" --epochs 2 --out "$work/full" >/dev/full 2>"$work/err" || code=$?
expect_exit 1 "a full disk"
grep -q 'standard output' "$work/err" || fail "the loss is not named"
[[ -s $work/full/last.safetensors ]] || fail "the run was not saved"

code=0 && "${train[@]}" --epochs 1 --out "$work/closed" <&- >&- 2>&- || code=$?
expect_exit 1 "closed streams"
! grep -v '^{"event":"\(progress\|epoch\)"' "$work/closed/metrics.jsonl" || fail "those are no metrics"

code=0 && { env --default-signal=PIPE "${train[@]}" --epochs 1000 --out "$work/pipe" 2>&1 | head -n 4 >/dev/null; } || code=$?
expect_exit 141 "a reader that goes away"
[[ -s $work/pipe/last.safetensors ]] || fail "the run was not saved"
