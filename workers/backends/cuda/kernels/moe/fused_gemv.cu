// A whole mixture of experts in two launches, for steps so small that launches cost as much as the weights do.
//
// There are no lists. Each choice streams its expert by itself, and choices of the same expert meet in L2. The first
// kernel routes as well, and the second sums. The compiler's IS_DOWN says which of them this file is.
#include "moe/stream.cuh"

constexpr int SPREAD = Weights::PARTS, DEPTH = WEIGHT_FORMAT == DENSE ? 6 : 4;

#if !IS_DOWN
#include "moe/router.cuh"

// The first `bytes` of each expert's data or scales, which lie `stride` apart. Both are whole vectors.
struct Span {
  const unsigned char* start;
  int stride, bytes;

  // Has L2 fetch the block's part.
  __device__ void prefetch(int expert, int parts) const {
#if __CUDA_ARCH__ >= 900
    const int each = (bytes / 16 + parts - 1) / parts * 16, first = blockIdx.y * each;
    if (first < bytes)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                   ::"l"(start + u64(expert) * stride + first), "r"(min(each, bytes - first)) : "memory");
#endif
  }
};

// Memory would idle before and between the kernels. The shared expert is known without routing, so all its matrices are
// fetched while the scores are still being computed. The others' second matrix follows on their first.
struct Prefetches {
  Span of_routed[2], of_shared[6];
};

// Blocks are laid out as (choice, bands), and every warp finds its expert for itself. One more block along y leaves
// the choice for the second kernel.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
gate_up(const __grid_constant__ Matmul matmul, const __grid_constant__ Router router,
        const __grid_constant__ Prefetches prefetches, Choice* choices, const int* num_tokens, int log_splits) {
  let_next_kernel_start();
  const int token = blockIdx.x / PLACES, place = blockIdx.x % PLACES, lane = threadIdx.x % 32, parts = gridDim.y - 1;
  const bool is_real = token < *num_tokens, is_routed = place < PER_TOKEN;
  const WarpRouter routing(router);
  if (!is_routed && token == 0 && threadIdx.x < 6) prefetches.of_shared[threadIdx.x].prefetch(0, parts);
  await_previous_kernel();
  if (!is_real) return;
  if (blockIdx.y == parts) {
    const Choice choice = routing.choose(token);
    if (threadIdx.x == place) choices[blockIdx.x] = choice;
    return;
  }
  const int expert = is_routed ? routing.own(__shfl_sync(ALL_LANES, routing.best_experts(token, place + 1), place)) : OWN_EXPERTS;
  if (expert == ELSEWHERE) return;
  multiply_bands<DEPTH, SPREAD>(matmul, expert, lane < 4 * SPREAD ? int(blockIdx.x) : -1, log_splits, [&] {
    if (is_routed && threadIdx.x < 2) prefetches.of_routed[threadIdx.x].prefetch(expert, parts);
    __syncwarp();
  });
}
EXPORT(gate_up, THREADS, 0)

#else

// Several warps share a place if there are few. Blocks are few too, so each keeps in flight what its registers hold.
constexpr int LOG_SPLITS = PLACES > 4 ? 0 : PLACES > 2 ? 1 : 2, DOWN_WARPS = PLACES << LOG_SPLITS;
constexpr int DOWN_RESIDENT = DOWN_WARPS > 8 ? 1 : 2, DOWN_DEPTH = DOWN_WARPS > 16 ? 2 : DEPTH;

// Blocks are laid out as (token, band), and take that band of all the token's experts. Rows of padding become zeros.
extern "C" __global__ void __launch_bounds__(32 * DOWN_WARPS, DOWN_RESIDENT)
down(const __grid_constant__ Matmul matmul, const Choice* choices, const int* num_tokens) {
  let_next_kernel_start();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, number = blockIdx.x * PLACES + (warp >> LOG_SPLITS);
  const bool is_real = blockIdx.x < *num_tokens;
  const Split split(matmul.width(), warp, LOG_SPLITS);
  await_previous_kernel();
  const Choice choice = is_real ? choices[number] : Choice{0, ELSEWHERE};
  BandStream<DOWN_DEPTH, SPREAD> stream;
  if (choice.expert != ELSEWHERE)
    stream.multiply(matmul, choice.expert, blockIdx.y, lane < 4 * SPREAD ? matmul.input_of(number) : nullptr, split, [] {});
  if (split.start) stream.low_terms.bias = stream.high_terms.bias = 0;

  __shared__ float of_warp[DOWN_WARPS][16];
  if (stream.t == 0) {
    of_warp[warp][stream.g] = choice.share * stream.low_terms(stream.sums[0]);
    of_warp[warp][stream.g + 8] = choice.share * stream.high_terms(stream.sums[2]);
  }
  __syncthreads();
  const int column = 16 * blockIdx.y + threadIdx.x;
  if (threadIdx.x >= 16 || column >= matmul.num_outputs) return;
  float sum = 0;
#pragma unroll
  for (int from = 0; from < DOWN_WARPS; from++) sum += of_warp[from][threadIdx.x];
  matmul.output_of(blockIdx.x)[column] = Element(sum);
}
EXPORT(down, 32 * DOWN_WARPS, 0)
#endif
