// The two ends of a mixture of experts: listing each expert's choices, and summing what the experts gave.
// moe.cuh describes the choices and their lists, which are empty between layers.
#include "moe/router.cuh"

constexpr int THREADS = 128, WARPS = THREADS / 32;

// A warp takes one token, and lane i lists the choice in its place i. Rows of padding choose nothing.
extern "C" __global__ void __launch_bounds__(THREADS)
route(Choice* choices, const Lists lists, const __grid_constant__ Router router, const int* num_tokens) {
  let_next_kernel_start();
  const int token = blockIdx.x * WARPS + threadIdx.x / 32, place = threadIdx.x % 32;
  const bool is_real = token < *num_tokens;
  const WarpRouter routing(router);
  await_previous_kernel();
  if (!is_real) return;
  const Choice choice = routing.choose(token);
  if (place >= PLACES) return;
  choices[token * PLACES + place] = choice;
  if (choice.expert != ELSEWHERE)
    lists.of(choice.expert)[atomicAdd(lists.lengths + choice.expert, 1)] = token * PLACES + place;
}

// Blocks are laid out as (row of the bucket, columns), 16 bytes per thread. Rows of padding become zeros.
// It also empties the lists, for the next layer.
extern "C" __global__ void __launch_bounds__(THREADS)
combine(Element* output, const Element* rows, int width, const Choice* choices, const Lists lists,
        const int* num_tokens) {
  let_next_kernel_start();
  const bool is_real = blockIdx.x < *num_tokens;
  await_previous_kernel();
  if (blockIdx.x + blockIdx.y == 0)
    for (int i = threadIdx.x; i < LISTS; i += THREADS) lists.lengths[i] = 0;
  const int at = (blockIdx.y * THREADS + threadIdx.x) * VECTOR, first = blockIdx.x * PLACES;
  if (at >= width) return;
  float sums[VECTOR] = {};
  if (is_real) {
    Choice own[PLACES];
    uint4 vectors[PLACES];  // All are asked for before the first is used.
#pragma unroll
    for (int i = 0; i < PLACES; i++) own[i] = choices[first + i];
#pragma unroll
    for (int i = 0; i < PLACES; i++) {
      const bool is_own = OWN_EXPERTS == NUM_EXPERTS || own[i].expert != ELSEWHERE;
      vectors[i] = is_own ? load_once(rows + u64(first + i) * width + at) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < PLACES; i++) {
      float values[VECTOR];
      unpack(vectors[i], values);
#pragma unroll
      for (int j = 0; j < VECTOR; j++) sums[j] += own[i].share * values[j];
    }
  }
  store(output + u64(blockIdx.x) * width + at, pack(sums));
}
EXPORT(route, THREADS, 0)
EXPORT(combine, THREADS, 0)
