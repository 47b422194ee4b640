// A whole mixture of experts in two launches, for steps so small that launches cost as much as the weights do.
//
// There are no lists. Each choice streams its expert by itself, and choices of the same expert meet in L2. The first
// kernel routes as well, and the second sums. The compiler's IS_DOWN says which of them this file is.
#include "moe/stream.cuh"

// The compiler defines RESIDENT_WARPS, which share a multiprocessor's registers. More of them keep fewer turns in flight.
constexpr int SPREAD = Weights::PARTS, DEPTH = (WEIGHT_FORMAT == DENSE ? 6 : 4) * 16 / RESIDENT_WARPS;

#if !IS_DOWN
#include "moe/router.cuh"

// The first `bytes` of each expert's data or scales, which lie `stride` apart. Both are whole vectors.
struct Span {
  const unsigned char* start;
  int stride, bytes;

  // Has L2 fetch one of its equal parts.
  __device__ void prefetch(int expert, int part, int parts) const {
    const int each = (bytes / 16 + parts - 1) / parts * 16, first = part * each;
    if (first < bytes) prefetch_run(start + u64(expert) * stride + first, min(each, bytes - first));
  }
};

// The warps of the whole grid are laid out as (split, choice, band), and each finds its expert for itself. Those of a
// band before the first leave the choices for the second kernel. Memory would idle between the two kernels, so a warp
// that has its own weights prefetches some of those that its expert has in the second.
extern "C" __global__ void __launch_bounds__(32 * RESIDENT_WARPS, 1)
gate_up(const __grid_constant__ Matmul matmul, const __grid_constant__ Router router, const Span down_data,
        const Span down_scales, Choice* choices, const int* num_tokens, int num_choices, int log_splits) {
  let_next_kernel_start();
  const int lane = threadIdx.x % 32, warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32, unit = warp >> log_splits;
  const int choice = unit % num_choices, token = choice / PLACES, place = choice % PLACES;
  const int band = unit / num_choices - 1, bands = (matmul.num_outputs - 1) / matmul.BAND_OUTPUTS + 1;
  const bool is_real = token < *num_tokens, is_routed = place < PER_TOKEN, is_first = warp == unit << log_splits;
  const WarpRouter routing(router);
  await_previous_kernel();

  int expert = ELSEWHERE;
  if (band >= 0 && is_routed) {
    expert = routing.own(__shfl_sync(ALL_LANES, routing.best_experts(token, place + 1), place));
  } else if (band >= 0) {
    expert = OWN_EXPERTS;
  } else if (is_first) {
    const Choice chosen = routing.choose(token);
    if (lane == place) choices[choice] = is_real ? chosen : Choice{0, ELSEWHERE};
  }
  if (!is_real) expert = ELSEWHERE;
  multiply_band<RESIDENT_WARPS, DEPTH, SPREAD>(matmul, expert, band, lane < 4 * SPREAD ? choice : -1, log_splits, [&] {
    if (is_routed && lane == 0) down_data.prefetch(expert, band, bands), down_scales.prefetch(expert, band, bands);
  });
}
EXPORT(gate_up, 32 * RESIDENT_WARPS, 0)

#else

constexpr int DOWN_WARPS = PLACES > RESIDENT_WARPS ? PLACES : RESIDENT_WARPS, DOWN_DEPTH = PLACES > RESIDENT_WARPS ? 2 : DEPTH;

// Blocks are laid out as (token, band), and take that band of all the token's experts, with 2^`log_splits` warps for
// each. Rows of padding become zeros.
extern "C" __global__ void __launch_bounds__(32 * DOWN_WARPS, 1)
down(const __grid_constant__ Matmul matmul, const Choice* choices, int log_splits) {
  let_next_kernel_start();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, number = blockIdx.x * PLACES + (warp >> log_splits);
  const Split split(matmul.width(), warp, log_splits);
  await_previous_kernel();
  const Choice choice = choices[number];
  BandStream<DOWN_DEPTH, SPREAD> stream;
  const Element* input = lane < 4 * SPREAD ? matmul.input_of(number) : nullptr;
  if (choice.expert != ELSEWHERE) stream.multiply(matmul, choice.expert, blockIdx.y, input, split);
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
  for (int from = 0; from < DOWN_WARPS; from++) sum += from < PLACES << log_splits ? of_warp[from][threadIdx.x] : 0;
  matmul.output_of(blockIdx.x)[column] = Element(sum);
}
EXPORT(down, 32 * DOWN_WARPS, 0)
#endif
