#!/usr/bin/env bash
# examples/gpt2.cc learns a text, resumes, and refuses what it cannot use.   usage: gpt2_test.sh GPT2
set -euo pipefail

gpt2=$1
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
expect() { grep -aq -- "$1" "$work/out" || { cat "$work/out" && echo "FAILED: no '$1'" && exit 1; }; }

for _ in {1..1000}; do echo "all work and no play"; done >"$work/text"
"$gpt2" "$work/text" "$work/run" 40 &>"$work/out"
"$gpt2" "$work/text" "$work/run" 100 &>"$work/out"
expect 'step 40'
expect 'held-out loss 0\.[0-4]'
expect 'all work'

# The tiny model's products are too small to gain, and it says so.
"$gpt2" --fp8 "$work/text" "$work/run" 102 &>"$work/out"
expect 'step 100'
expect 'products in FP8: 0'

echo "too short" >"$work/short"
"$gpt2" "$work/short" "$work/other" &>"$work/out" || true
expect 'needs over'
printf abc >"$work/odd.bin"
"$gpt2" "$work/odd.bin" "$work/other" &>"$work/out" || true
expect 'not of 16 bits'
