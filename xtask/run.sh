#!/usr/bin/env bash
# Runs a bundle made by `cargo xtask bundle` on this machine's GPUs.
# Usage: run.sh [PART...]    parts: test, test-sm80, examples, libnccl (the default is these),
#   torch-suite (needs the package expecttest), torch-programs, cupy, sanitize, bench,
#   unpack (only fills the folder `files` beside this script, as every part does)
set -uo pipefail
here=$(cd "$(dirname "$0")" && pwd)/files || exit
mkdir -p "$here" && tar --no-same-owner -C "$here" -xJf - <"$here.tar.xz" || exit
export RANKFOLD_BIN=$here/rankfold
# For cuBLAS.
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64

# Ranks that share a GPU need a hardware queue each. Other programs start faster with the default.
with_queues() { CUDA_DEVICE_MAX_CONNECTIONS=32 "$@"; }

tests() { with_queues "$here/tests/suite" gpu --test-threads=1 && "$here/tests/cli" --test-threads=1; }

examples() {
  "$here/examples/two_ranks" && "$here/examples/demo" "$here/data/tensor_parallel.safetensors" &&
    "$here/examples/tensor_parallel" || return
  local folder status
  folder=$(mktemp -d) || return
  "$here/examples/gradient_step" "$here/data/gradients.safetensors" --out "$folder/out" --max-norm 0.25
  status=$?
  rm -r "$folder"
  return $status
}

# The C program, which needs CUDA's runtime, and a program on `cudarc::nccl`.
libnccl() {
  local cuda=${CUDA_HOME:-/usr/local/cuda} folder cases name status=0
  folder=$(mktemp -d) || return
  cc -std=gnu11 -DON_GPU -pthread -I"$here/nccl" -I"$cuda/include" "$here"/nccl/c/*.c -o "$folder/cases" \
    "$here/nccl/libnccl.so.2" -L"$cuda/lib64" -lcudart_static -ldl -lrt &&
    cases=$(preloaded "$folder/cases") || status=1
  for name in ${cases:-}; do
    preloaded "$folder/cases" "$name" && echo "$name passed" || { echo "$name FAILED"; status=1; }
  done
  rm -r "$folder"
  RANKFOLD_LIBNCCL=$here/nccl/libnccl.so.2 "$here/tests/suite" --ignored our_own_library_serves && return $status
}

preloaded() { LD_PRELOAD=$here/nccl/libnccl.so.2 "$@"; }

# The short tests: the tools slow kernels down by orders of magnitude.
sanitize() {
  local tool name status=0 names=(
    min_and_max_keep_nan_and_order_zeros lengths_need_not_divide_evenly beyond_the_workspace_goes_in_chunks
    spare_threads_stay_for_the_reduction either_buffer_may_be_misaligned views_may_be_misaligned_or_in_place
    in_place_no_rank_reads_a_result bytes_are_copied_from_and_to_any_offset every_bit_pattern_is_data
    the_raw_calls_take_what_nccls_do a_ring_of_sends_beyond_the_workspace_does_not_wait_for_itself
    a_wild_row_spoils_only_itself fewer_rows_than_ranks every_fast_kernel_takes_every_fusion
    a_decoding_step_gives_codes_with_every_scale a_block_takes_several_rows_at_a_time_over_channels
    the_first_of_equal_magnitudes_are_kept the_residual_is_added_back keeping_nothing_expands_to_zeros
    the_range_covers_more_than_one_warp has_the_bits_of_the_whole_and_a_part_of_its_state
    graphs_of_a_micro_batch_and_of_the_step_replay_in_any_number in_any_mix_of_calls_grids_and_graphs
  )
  # A filter that matches no test would pass.
  for name in "${names[@]}"; do
    [[ $("$here/tests/suite" --list "$name::gpu") = *": test"* ]] || { echo "there is no test $name" >&2; return 1; }
  done
  for tool in memcheck racecheck synccheck initcheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 "$here/tests/suite" --test-threads=1 "${names[@]/%/::gpu}" ||
      status=1
  done
  return $status
}

[ $# -gt 0 ] || set -- test test-sm80 examples libnccl
failed=()
for part; do
  echo "== $part"
  case $part in
    test) tests ;;
    test-sm80) RANKFOLD_PTX=sm_80 tests ;;
    examples) with_queues examples ;;
    libnccl) libnccl ;;
    torch-suite) preloaded python3 "$here/frameworks/torch_suite.py" --only "$here/frameworks/torch_suite.txt" ;;
    torch-programs) preloaded python3 "$here/frameworks/torch_programs.py" ;;
    cupy) preloaded python3 "$here/frameworks/cupy_program.py" ;;
    sanitize) with_queues sanitize ;;
    bench) "$here/rankfold" bench ;;
    unpack) ;;
    *) echo "there is no such part" >&2; false ;;
  esac || failed+=("$part")
done
[ ${#failed[@]} = 0 ] || { echo "FAILED: ${failed[*]}" >&2; exit 1; }
echo "all parts passed"
