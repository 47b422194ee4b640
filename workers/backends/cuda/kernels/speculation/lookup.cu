// Guesses that a request goes on as it did when its last tokens came up before, as in editing and quoting.
//
// Each slot's last `width` tokens lie in a ring. A block takes one drafting entry at a time: it appends the tokens that the
// step has settled, and then its threads try every earlier position as the end of a match.
#include "speculation/round.cuh"

constexpr int THREADS = 1024;

struct History {
  int* ring;
  int width;

  __device__ int& operator[](int position) const { return ring[u32(position) % width]; }
};

// Returns the position after the latest of the longest runs that equal the tokens up to `newest`, or 0 if there is none.
__device__ int after_best_match(History history, int newest) {
  __shared__ int best;  // A match's length times the width, plus its end's distance from `oldest`.
  if (threadIdx.x == 0) best = 0;
  __syncthreads();
  const int oldest = max(0, newest + 1 - history.width), last = history[newest];
  int own = 0;
#pragma unroll 4
  for (int end = oldest + threadIdx.x; end < newest; end += THREADS) {
    if (history[end] != last) continue;
    const int longest = min(LONGEST_MATCH, end - oldest + 1);
    int length = 1;
    while (length < longest && history[end - length] == history[newest - length]) length++;
    if (length >= SHORTEST_MATCH) own = max(own, length * history.width + end - oldest);
  }
  if (own) atomicMax(&best, own);
  __syncthreads();
  return best ? oldest + best % history.width + 1 : 0;
}

extern "C" __global__ void __launch_bounds__(THREADS)
look_up_guesses(Round* rounds, int* histories, int width, const DraftCounts* counts, const Drafting* drafting,
                const Token* tokens, const int* last_sampled) {
  for (int index = blockIdx.x; index < counts->entries; index += gridDim.x) {
    const auto [slot, row, newest] = drafting[index];
    const History history{histories + u64(slot) * width, width};
    Round& round = rounds[slot];
    for (int back = threadIdx.x; back <= round.num_accepted + 1; back += THREADS)
      history[newest - back] = back ? tokens[row + 1 - back].id : last_sampled[slot];
    __syncthreads();

    // A match near the end means a loop, so what follows it is repeated. The newest token may be NON_FINITE.
    const int start = after_best_match(history, newest), period = newest + 1 - start;
    for (int j = threadIdx.x; j < counts->guesses; j += THREADS)
      round.guesses[j] = start ? max(history[start + j % period], 0) : 0;
    if (threadIdx.x == 0 && !start) round.num_found = 0;
  }
}
EXPORT(look_up_guesses, THREADS, 0)
