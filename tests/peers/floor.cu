// A lower bound for a small all-reduce: a Lamport one-shot with no protocol state. The host picks
// the buffer, which a graph that is replayed cannot do, and no wait has a deadline.
// Usage: floor TRIALS.csv
#include "ranks.cuh"

struct Buffers {
  uint4* of[kMaxWorld];
};

__device__ void put(uint4* place, uint4 v) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(place), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

template <int W>
__global__ void one_shot(Buffers buffers, uint4* own, int rank, int base, const uint4* from, uint4* to) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, n = gridDim.x * blockDim.x;
  cudaGridDependencySynchronize();
  uint4 mine = from[i], v[W];
#pragma unroll
  for (int r = 0; r < W; ++r)
    if (r != rank) put(buffers.of[r] + base + rank * n + i, mine);
  for (bool missing = true; missing;) {
    missing = false;
#pragma unroll
    for (int r = 0; r < W; ++r) {
      v[r] = mine;
      if (r != rank)
        asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v[r].x), "=r"(v[r].y), "=r"(v[r].z), "=r"(v[r].w)
                     : "l"(own + base + r * n + i));
    }
#pragma unroll
    for (int r = 0; r < W; ++r) missing |= v[r].x == ~0u | v[r].y == ~0u | v[r].z == ~0u | v[r].w == ~0u;
  }
  uint4 out;
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    float sum = 0;
#pragma unroll
    for (int r = 0; r < W; ++r) sum += float(((bf16*)&v[r])[k]);
    ((bf16*)&out)[k] = sum;
  }
  to[i] = out;
#pragma unroll
  for (int r = 0; r < W; ++r)
    if (r != rank) put(own + base + r * n + i, {~0u, ~0u, ~0u, ~0u});
}

int main(int argc, char** argv) {
  if (argc != 2) return fprintf(stderr, "usage: %s TRIALS.csv\n", argv[0]), 2;
  Ranks ranks(argv[1]);
  constexpr int kBufferPacks = kMaxWorld * 8192;
  Buffers buffers;
  for (auto& both : buffers.of) {
    both = device_zeros<uint4>(2 * kBufferPacks);
    CHECK(cudaMemset(both, 0xff, 2 * kBufferPacks * sizeof(uint4)));
  }
  for (int world : kWorlds)
    for (int hidden : kHiddens)
      for (int tokens : {1, 8})
        for (bool pdl : {false, true})
          for (int block : {32, 64, 128}) {
            Trial t{pdl ? "stateless_pdl" : "stateless", "oneshot", tokens * hidden / 8 / block, block, 0};
            t.enqueue = [&](int r, cudaStream_t stream, size_t shift, bool) {
              Launch launch(t.grid, block, 0, pdl, stream);
              auto kernel = world == 2 ? one_shot<2> : world == 4 ? one_shot<4> : one_shot<8>;
              CHECK(cudaLaunchKernelEx(&launch.config, kernel, buffers, buffers.of[r], r,
                                       shift ? kBufferPacks : 0, (const uint4*)(ranks.input[r] + shift),
                                       (uint4*)ranks.out[r]));
            };
            ranks.run({world, tokens, hidden, false}, t);
          }
}
