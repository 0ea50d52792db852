#!/usr/bin/env bash
# Runs the manual's programs one after another.   usage: programs_test.sh MEZZO FINE_TUNE CLASSIFY OWN_RUN PICTURE PICTURE
set -euo pipefail

work=$TEST_TMPDIR
export MEZZO_CACHE_DIR=$work/cache
mkdir -p "$work"/data/{train,val}/{first,second}
for name in {1..32}; do
  cp "$5" "$work/data/train/first/$name.bmp"
  cp "$6" "$work/data/train/second/$name.bmp"
done
cp "$5" "$work/data/val/first/a.bmp"
cp "$6" "$work/data/val/second/a.bmp"

"$1" train --data "$work/data" --model resnet8 --image-size 16 --epochs 4 --no-augment --out "$work/pretrained"
mv "$work/data/train/second" "$work/data/train/third"
mv "$work/data/val/second" "$work/data/val/third"
"$2" "$work/pretrained" "$work/data" "$work/tuned.safetensors" | grep -c '^top-1 ' | grep -x 2
"$3" "$work/tuned.safetensors" "$5" "$6" | grep -cE ': (first|third), [0-9.]+%$' | grep -x 2

first=$("$4" "$work/own")
[[ $first == "top-1 "[7-9]?.* && $("$4" "$work/own") == "$first" ]]
