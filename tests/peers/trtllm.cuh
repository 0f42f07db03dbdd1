// TensorRT-LLM's Lamport one-shot and two-shot fused allreduce, as shipped in FlashInfer.
// Its launcher sizes the grid for a whole GPU, so the kernels are launched from here over a sweep
// of cluster sizes and grids. The sweep holds the launcher's own geometry wherever W of them fit.
#pragma once
#include <array>
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#include <set>

#include "ranks.cuh"

namespace peer = flashinfer::trtllm_allreduce_fusion;
using Pattern = peer::AllReduceFusionPattern;
using Params = peer::AllReduceFusionParams<bf16>;
constexpr bool kFp32Accumulate = true;

__global__ void fill_words(uint32_t* p, size_t n, uint32_t word) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) p[i] = word;
}

// Per rank, the pointer table that the kernels expect: W two-shot buffers, W barrier arrays,
// W Lamport triple buffers, then the rank's own state words.
struct Workspace {
  void** table[kMaxWorld];
  std::vector<void*> owned;

  explicit Workspace(int world) {
    size_t slot_bytes = world * kMaxElems * sizeof(bf16), lamport_words = 3 * slot_bytes / 4;
    std::vector<void*> shared(3 * world);
    for (int r = 0; r < world; ++r) {
      shared[r] = device_zeros<bf16>(2 * kMaxElems);
      shared[world + r] = device_zeros<int>(world * peer::details::kBarrierFlagCount);
      auto* lamport = device_zeros<uint32_t>(lamport_words);
      fill_words<<<1024, 256>>>(lamport, lamport_words, 0x80008000u);  // bf16 -0: "not written"
      shared[2 * world + r] = lamport;
    }
    owned = shared;
    for (int r = 0; r < world; ++r) {
      auto entries = shared;
      entries.push_back(to_device(std::vector<int>{0, 0, 0, int(slot_bytes), 0}));
      table[r] = to_device(entries);
      owned.insert(owned.end(), {entries.back(), table[r]});
    }
    CHECK(cudaDeviceSynchronize());
  }
  ~Workspace() {
    for (void* p : owned) CHECK(cudaFree(p));
  }
};

// What the parameters of all its kernels have in common.
template <typename P>
void set_common(P& p, Ranks& ranks, const Workspace& ws, const Case& c, int r, size_t shift) {
  p.nranks = c.world, p.rank = r, p.size = c.elems(), p.hidden_dim = c.hidden;
  p.workspace = ws.table[r];
  p.allreduce_in = ranks.input_of(c, r) + shift;
  p.allreduce_out = p.norm_out = p.quant_out = ranks.out[r];
  p.residual_in = ranks.residual[r] + shift;
  p.residual_out = ranks.residual_out[r];
  p.rms_gamma = ranks.gamma[r], p.rms_eps = kEps;
}

// Each other type of parameters has an overload too.
inline void set_own(Params& p, Ranks& ranks, int r) {
  p.scale_factor = ranks.static_scale, p.scale_out = ranks.scales[r];
}

// `units`: the most clusters that have work. `copies`: kernels of one rank resident at a time.
template <typename P, typename... Extra>
void sweep(Ranks& ranks, const Workspace& ws, const Case& c, const char* name, const char* algo,
           bool pdl, int units, int copies, void (*kernel)(P, Extra...), Extra... extra) {
  cudaFuncAttributes attributes;
  CHECK(cudaFuncGetAttributes(&attributes, kernel));
  for (int cluster : {1, 2, 4, 8}) {
    int block = c.hidden / 8 / cluster;  // a cluster covers one token, 16 bytes a thread
    if (block < 128 || block > attributes.maxThreadsPerBlock) continue;
    int resident;
    Launch query(cluster, block, cluster, false, nullptr);
    CHECK(cudaOccupancyMaxActiveClusters(&resident, kernel, &query.config));
    int share = resident / (c.world * copies);
    int whole_gpu = ranks.sm_count / cluster;
    std::set<int> counts;
    for (int cap : {whole_gpu / c.world, whole_gpu, share / 2, share}) {
      int count = std::min({cap, share, units, peer::details::kBarrierFlagCount / cluster});
      if (count > 0) counts.insert(count);
    }
    for (int count : counts) {
      Trial t{name, algo, count * cluster, block, cluster};
      // The MoE kernel rounds to bf16 after each rank that it adds.
      if (c.fusion == Fusion::kExperts) t.tolerance *= 4;
      t.enqueue = [&](int r, cudaStream_t stream, size_t shift, bool) {
        P p{};
        set_common(p, ranks, ws, c, r, shift);
        set_own(p, ranks, r);
        Launch launch(t.grid, block, cluster, pdl, stream);
        CHECK(cudaLaunchKernelEx(&launch.config, kernel, p, extra...));
      };
      ranks.run(c, t);
    }
  }
}

template <int W, Pattern P>
void run_case(Ranks& ranks, const Workspace& ws, const Case& c) {
  auto oneshot = peer::allreduce_fusion_kernel_oneshot_lamport<P, bf16, W, kFp32Accumulate, true>;
  auto early = peer::allreduce_fusion_kernel_oneshot_lamport<P, bf16, W, kFp32Accumulate, false>;
  auto twoshot = peer::allreduce_fusion_kernel_twoshot_sync<P, bf16, W, kFp32Accumulate>;
  std::array<int, W> first, count;
  for (int r = 0, next = 0; r < W; next += count[r++]) first[r] = next, count[r] = (c.tokens + W - 1 - r) / W;

  for (bool pdl : {false, true}) {
    const char* name = pdl ? "trtllm_pdl" : "trtllm";
    sweep(ranks, ws, c, name, "oneshot", pdl, c.tokens, 1, oneshot);
    sweep(ranks, ws, c, name, "twoshot", pdl, count[0], 1, twoshot, first, count);
  }
  // trigger_completion_at_end = false: the next call becomes resident while this one runs.
  if (c.tokens <= 128) sweep(ranks, ws, c, "trtllm_pdl_early", "oneshot", true, c.tokens, 2, early);
}
