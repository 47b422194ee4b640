// Picks one token for each row of logits, with one block for each.
//
// A request that speculates has several rows in a row. They change nothing of its slot, which is left to the kernel that
// accepts. SPECULATES says whether a step can have such rows.
#include "sampling/draw.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
sample(int* sampled_ids, int* last_sampled, const Element* logits, const Counts* counts, const SampledRow* rows,
       const Sampling* samplings, u32* penalty_state, const unsigned char* masks, const Token* tokens,
       const int* head_rows) {
  if (blockIdx.x >= counts->sampled_rows) return;
  const int own = blockIdx.x;
  const SampledRow place = rows[blockIdx.x];
  const Sampling sampling = samplings[place.slot];
  u32* penalties = sampling.penalties_in(penalty_state);
  const unsigned char* mask = place.mask < 0 ? nullptr : masks + u64(place.mask) * MASK_BYTES;
  Row row{Logits(logits, gridDim.x, blockIdx.x), penalties, mask, sampling};
  bool is_tentative = false;
  if constexpr (SPECULATES) {
    while (row.num_guesses < own && rows[own - row.num_guesses - 1].slot == place.slot) row.num_guesses++;
    row.guesses = tokens + head_rows[own] + 1 - row.num_guesses;
    is_tentative = row.num_guesses || (own + 1 < counts->sampled_rows && rows[own + 1].slot == place.slot);
  }

  Best best;
  bool is_finite = true;
  row.scan([&](int id, float score) { best.offer(id, score), is_finite &= isfinite(score); });
  best.join_block();
  int id = best.id;
  if (!__syncthreads_and(is_finite)) id = NON_FINITE;
  else if (row.sampling.temperature > 0) id = draw({row, best.score}, place.position, [](int column) { return column; });

  if (threadIdx.x) return;
  sampled_ids[blockIdx.x] = id;
  if (is_tentative) return;
  last_sampled[place.slot] = id;
  if (penalties && id >= 0) penalties[id] = counted(penalties[id]);
}
EXPORT(sample, THREADS, 0)
