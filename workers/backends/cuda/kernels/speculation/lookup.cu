// Guesses that a request goes on as it did when its last tokens came up before, as in editing and quoting.
//
// Each slot's last WIDTH tokens lie in a ring. A block takes one entry at a time: it appends the tokens that the step has
// settled, and then its threads try every earlier position as the end of a match. All ranks find the same one.
#include "speculation/round.cuh"

constexpr int THREADS = 1024;

struct History {
  int* ring;

  __device__ int& operator[](int position) const { return ring[u32(position) % WIDTH]; }
};

// Returns the position after the latest of the longest runs that equal the tokens up to `newest`, or 0 if there is none.
__device__ int after_best_match(History history, int newest) {
  __shared__ int best;  // The match's length times WIDTH, plus its end's distance from `oldest`.
  if (threadIdx.x == 0) best = 0;
  __syncthreads();
  const int oldest = max(0, newest + 1 - WIDTH), last = history[newest];
  int own = 0;
#pragma unroll 4
  for (int end = oldest + threadIdx.x; end < newest; end += THREADS) {
    if (history[end] != last) continue;
    const int longest = min(LONGEST_MATCH, end - oldest + 1);
    int length = 1;
    while (length < longest && history[end - length] == history[newest - length]) length++;
    if (length >= SHORTEST_MATCH) own = max(own, length * WIDTH + end - oldest);
  }
  if (own) atomicMax(&best, own);
  __syncthreads();
  return best ? oldest + best % WIDTH + 1 : 0;
}

extern "C" __global__ void __launch_bounds__(THREADS)
look_up_guesses(Round* rounds, int* histories, const Counts* counts, const DraftCounts* draft_counts, const Entry* entries,
                const Verification* verifications, const Token* tokens, const int* sampled_ids) {
  for (int index = blockIdx.x; index < counts->entries; index += gridDim.x) {
    const Verification verification = verifications[index];
    if (verification.first_draw < 0) continue;
    const Token first = tokens[verification.first_drawing_row(entries[index])];
    const History history{histories + u64(first.slot) * WIDTH};
    Round& round = rounds[first.slot];
    for (int j = threadIdx.x; j <= round.num_accepted + 1; j += THREADS)
      history[first.position + j] = j ? sampled_ids[verification.first_draw + j - 1] : first.id;
    if (verification.drafting < 0) continue;

    __syncthreads();
    const int match = after_best_match(history, round.position);
    // A match near the end means a loop, so what follows it is repeated. Without one, the newest token is the padding.
    const int start = match ? match : round.position, period = round.position + 1 - start;
    for (int j = threadIdx.x; j < draft_counts->guesses; j += THREADS)
      round.guesses[j] = max(history[start + j % period], 0);
    if (threadIdx.x == 0 && !match) round.num_found = 0;
  }
}
EXPORT(look_up_guesses, THREADS, 0)
