// Turns each token's list of selected positions into a bit for each position, by which the prefill kernel masks.
// One block takes each token. It gathers the bits in shared memory, and stores them as one row of `selection.marks`.
#include "attention/selection.cuh"

constexpr int THREADS = 256, WORDS = 1024;  // It builds this many words at a time.

extern "C" __global__ void __launch_bounds__(THREADS)
mark_selected(const Counts* counts, const Token* tokens, Selection selection) {
  if (leaves_early(blockIdx.x < counts->tokens)) return;
  const int num_words = tokens[blockIdx.x].position / 32 + 1;
  await_previous_kernel();
  if (num_words > selection.words_per_token) return;

  __shared__ u32 words[WORDS];
  for (int first = 0; first < num_words; first += WORDS) {
    for (int i = threadIdx.x; i < WORDS; i += THREADS) words[i] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < selection.positions_per_token; i += THREADS) {
      const u32 position = selection.positions_of(blockIdx.x)[i], word = position / 32 - first;
      if (word < WORDS) atomicOr(words + word, 1u << position % 32);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < min(WORDS, num_words - first); i += THREADS)
      selection.marks_of(blockIdx.x)[first + i] = words[i];
  }
}
EXPORT(mark_selected, THREADS, 0)
