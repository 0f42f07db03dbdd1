// TensorRT-LLM's allreduce with residual and RMSNorm, and with FP8 output or MoE finalize.
// Usage: trtllm_fusions TRIALS.csv
#include <flashinfer/comm/trtllm_moe_allreduce_fusion.cuh>

#include "trtllm.cuh"

namespace moe = flashinfer::trtllm_moe_allreduce_fusion;

void set_own(moe::MoeFinalizeAllReduceFusionParams<bf16>& p, Ranks& ranks, int r) {
  p.top_k = kTopK;
  p.expanded_idx_to_permuted_idx = ranks.expert_map[r];
  p.expert_scale_factor = ranks.expert_weights[r];
}

template <int W>
void run_world(Ranks& ranks) {
  Workspace ws(W);
  // It has only one-shot. This form writes the residual and the norm's output, and no FP4.
  auto finalize = moe::moefinalize_allreduce_fusion_kernel_oneshot_lamport<bf16, W, true, true, false>;
  for (int hidden : kHiddens) {
    for (int tokens : kTokens) {
      Case c{W, tokens, hidden, true, Fusion::kFp8Static};
      run_case<W, Pattern::kARResidualRMSNormFP8Quant>(ranks, ws, c);
      c.fusion = Fusion::kFp8Token;
      run_case<W, Pattern::kARResidualRMSNormDynamicFP8Quant>(ranks, ws, c);
    }
    for (int tokens : kTokens) {
      Case c{W, tokens, hidden, true, Fusion::kExperts};
      for (bool pdl : {false, true})
        sweep(ranks, ws, c, pdl ? "trtllm_pdl" : "trtllm", "oneshot", pdl, tokens, 1, finalize);
    }
  }
}

int main(int argc, char** argv) {
  if (argc != 2) return fprintf(stderr, "usage: %s TRIALS.csv\n", argv[0]), 2;
  Ranks ranks(argv[1]);
  ranks.add_experts();
  run_world<2>(ranks);
  run_world<4>(ranks);
  run_world<8>(ranks);
}
