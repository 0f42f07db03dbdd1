#!/usr/bin/env bash
# Builds and runs the peer benchmarks on this machine's GPU (Hopper, CUDA 13). Run fetch.sh first.
# Usage: run.sh OUTPUT_DIR [PART...]    parts: allreduce fusions back_to_back single (the default is all)
set -uo pipefail
[ $# -ge 1 ] || { sed -n 's/^# Usage/usage/p' "$0" >&2; exit 2; }
mkdir -p "$1" && results=$(cd "$1" && pwd) || exit
shift
parts=" ${*:-allreduce fusions back_to_back single} "
cd "$(dirname "$0")" || exit
[ -d third_party/include ] || { echo "run fetch.sh first" >&2; exit 2; }
bin=$(mktemp -d)
trap 'rm -rf "$bin"' EXIT
export PYTHONUNBUFFERED=1
failed=0

wanted() { [[ $parts == *" $1 "* ]]; }
note() { echo "[${SECONDS}s] $*" >&2; }
fail() { note "FAILED: $*"; failed=1; }

builds=()
build() {
  nvcc -std=c++17 -O3 -DNDEBUG -arch="${ARCH:-sm_90a}" "$1.cu" -o "$bin/$1" "${@:2}" &
  builds+=($!)
}
# FlashInfer's norm.cuh includes these three and uses none; empty ones let a slim toolkit build it.
touch "$bin"/{cublasLt,cublas_v2,curand_kernel}.h
peer_flags=(-use_fast_math --expt-relaxed-constexpr -DFLASHINFER_ENABLE_BF16 -Ithird_party/include -I"$bin"
  -Xcompiler -Wno-terminate)
if wanted allreduce || wanted back_to_back; then
  build trtllm "${peer_flags[@]}" && build vllm "${peer_flags[@]}" && build floor
fi
wanted fusions && build trtllm_fusions "${peer_flags[@]}"
wanted single && build single_gpu
for pid in "${builds[@]}"; do wait "$pid" || fail build; done
note built

{
  nvidia-smi --query-gpu=name,driver_version,clocks.max.sm,power.limit --format=csv,noheader
  nvcc --version | grep release
  python3 -m pip list 2>/dev/null | grep -E '^(torch|triton|nvidia-nccl\S*) '
} >"$results/environment.txt"

# Adds to the trials file $1 those of the peer $2. It takes at most $3 seconds, and resumes after
# each trial that hangs (exit code 3).
sweep() {
  local deadline=$((SECONDS + $3)) status=3
  while [ $status = 3 ] && [ $SECONDS -lt $deadline ]; do
    timeout -k 5 $((deadline - SECONDS)) "$bin/$2" "$bin/trials.csv"
    status=$?
  done
  [ $status = 0 ] || fail "$2 (exit code $status)"
  cat "$bin/trials.csv" >>"$1" && rm "$bin/trials.csv"
  note "$2 done"
}

# Writes $1.csv, the best of the trials of the other arguments, each a PEER:SECONDS.
all_reduces() {
  local trials=$results/$1_trials.csv peer
  echo peer,op,algo,dtype,world,tokens,hidden,microseconds,min,max,grid,block,cluster,max_error,status >"$trials"
  for peer in "${@:2}"; do sweep "$trials" "${peer%:*}" "${peer#*:}"; done
  python3 summarize.py "$trials" >"$results/$1.csv" || fail "$1 results"
}

plain=(floor:30 vllm:90 trtllm:180)
behind_producer=()
wanted allreduce && behind_producer+=("${plain[@]}")
wanted fusions && behind_producer+=(trtllm_fusions:360)
[ ${#behind_producer[@]} = 0 ] || all_reduces allreduce "${behind_producer[@]}"
wanted back_to_back && BACK_TO_BACK=1 all_reduces back_to_back "${plain[@]}"

if wanted single; then
  {
    echo peer,op,variant,timing,elements,microseconds,gb_per_s
    timeout -k 5 40 "$bin/single_gpu" || fail single_gpu
    timeout -k 5 90 python3 torch_peers.py eager || fail torch eager
    timeout -k 5 240 python3 torch_peers.py compile || fail torch compile
  } >"$results/single_gpu.csv"
  note single done
fi

exit $failed
