#!/usr/bin/env bash
# Several ranks on one machine, over loopback.   usage: launch_test.sh MPIRUN MEZZO RANKS_TEST [cpu|cuda]
set -euo pipefail

mpirun=$1
mezzo=$2
ranks_test=$3
device=${4:-cpu}
work=$(mktemp -d)
trap 'jobs -p | xargs -r kill 2>/dev/null || true; rm -rf "$work"' EXIT
unset XML_OUTPUT_FILE TEST_PREMATURE_EXIT_FILE  # ranks would write over each other
export HOME=$work MEZZO_THREADS=1 NCCL_SOCKET_IFNAME=lo

# With a host name for each, NCCL lets ranks share a GPU.
launch() {
  timeout 120 "$mpirun" --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,tcp \
    --mca btl_tcp_if_include lo -n "$1" sh -c \
    'echo $$ >"$HOME/pid$OMPI_COMM_WORLD_RANK"; NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$@"' - "${@:2}" </dev/null
}
train=("$mezzo" train --json --device "$device" --deterministic --image-size 4 --batch-size 8)
# Runs the rest of its arguments, which must end with that exit code; "any" is any but 0 and the time limit's.
expect_exit() {
  local code=0
  "${@:2}" >"$work/out" 2>"$work/err" || code=$?
  [[ $code == "$1" || ($1 == any && $code != 0 && $code != 124) ]] || fail "exit code $code, not $1"
}
expect_once() { [[ $(cat "$work/out" "$work/err" | grep -c -- "$1") == 1 ]] || fail "'$1' is not there just once"; }
fail() {
  cat "$work/out" "$work/err"
  echo "FAILED: $1"
  exit 1
}

echo "== The library"
expect_exit 0 launch 2 "$ranks_test" --gtest_filter="*/$device"
[[ $device == cuda ]] || expect_exit 0 launch 3 "$ranks_test" --gtest_filter="*/cpu"

echo "== Rank 0 alone prints, and names the rank of a fault"
expect_exit 0 launch 2 "${train[@]}" --max-steps 6 --loss-scale 64 --inject inf:layer2.0.conv1:3@1 --out "$work/a"
expect_once '"event":"end".*"skipped_steps":1,.*"ranks":2'
expect_once 'step 3 skipped.* rank 1, layer2.0.conv1, forward'

echo "== No notice lands in a line of JSON"
expect_exit 0 launch 2 "${train[@]}" --batch-size 1000 --epochs 8 --numerics-every 12
! grep -v '^{"event":.*}$' "$work/out" && ! grep '["{}]' "$work/err" || fail "those lines are mixed"

echo "== A checkpoint resumes on other numbers of ranks"
expect_exit 0 "${train[@]}" --max-steps 8 --out "$work/a" --resume
expect_once 'Each of 1 now takes 2 batches of 8, which makes 16'
expect_exit 0 launch 3 "${train[@]}" --max-steps 10 --out "$work/a" --resume
expect_once '"event":"end".*"steps":10,.*"ranks":3'

echo "== Errors end all ranks with their code"
expect_exit 3 launch 2 "${train[@]}" --max-steps 40 --loss-scale 64 --inject nan:conv1:2-40@1 --out "$work/b"
expect_once 'diverged.* rank 1, conv1'
[[ -s $work/b/last.safetensors ]] || fail "the last good state was not saved"
expect_exit 2 launch 2 "${train[@]}" --out "$work/a"
expect_once 'belongs to another run'

echo "== Ranks that differ, or that do not find each other, are refused"
expect_exit 2 launch 2 sh -c 'exec "$@" --lr 0.$OMPI_COMM_WORLD_RANK' - "${train[@]}"
expect_once 'rank 0 has optimizer.lr 0, and rank 1 has optimizer.lr 0.1'
for rank in 0 1; do
  for file in {a,b}/{1,2,3,4,5,6,7,8,9}; do install -D tests/framework/pictures/plain.bmp "$work/set$rank/$file.bmp"; done
done
by_rank=(sh -c 'exec "$@" --data "$HOME/set$OMPI_COMM_WORLD_RANK"' - "${train[@]}")
cp tests/framework/pictures/palette.bmp "$work/set1/a/1.bmp"
expect_exit 2 launch 2 "${by_rank[@]}"
expect_once 'rank 0 has .* images of 4x4, with content'
mv "$work/set1/b" "$work/set1/c"
expect_exit 2 launch 2 "${by_rank[@]}"
expect_once 'the classes a, b, and rank 1 has the classes a, c'
expect_exit 1 launch 1 env OMPI_COMM_WORLD_SIZE=2 "${train[@]}"
expect_once '2 processes were started'
expect_exit 1 env TORCHELASTIC_RUN_ID=a WORLD_SIZE=2 "${train[@]}"

signal_rank_one() {
  until [[ -e $2/last.safetensors ]]; do sleep 0.1; done
  kill "-$1" "$(<"$work/pid1")"
}
for signal in TERM KILL STOP; do
  echo "== Rank 1 gets SIG$signal"
  signal_rank_one "$signal" "$work/$signal" &
  expect_exit any launch 2 "${train[@]}" --epochs 10000 --checkpoint-every 5 --rank-timeout 8 --out "$work/$signal"
  case $signal in
    TERM) expect_once 'interrupted after step' ;;
    KILL) grep -q 'rank 1 with PID\|rank .*died\|Socket closed' "$work/out" "$work/err" || fail "the death is not reported" ;;
    STOP) expect_once 'rank 0: another rank has died or hangs: this one waited 8 s' ;;
  esac
  expect_exit 0 "$mezzo" export --checkpoint "$work/$signal/last.safetensors" --out "$work/whole.safetensors"
done
