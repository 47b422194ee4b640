// Whisper's last rule for a transcript: if the allowed timestamps together are likelier than each other allowed token,
// the row's mask is narrowed to them. They are the ids from `first_timestamp` on. There is one block for each row.
#include "sampling/logits.cuh"

constexpr int MASK_BYTES = (VOCAB + 31) / 32 * 4;

extern "C" __global__ void __launch_bounds__(THREADS)
prefer_timestamps(unsigned char* masks, int first_timestamp, const Element* all_logits, const Counts* counts,
                  const SampledRow* rows) {
  if (blockIdx.x >= counts->sampled_rows || rows[blockIdx.x].mask < 0) return;
  unsigned char* mask = masks + u64(rows[blockIdx.x].mask) * MASK_BYTES;
  const Logits logits(all_logits, gridDim.x, blockIdx.x);
  float best_other = MINUS_INFINITY;
  logits.scan([&](int first, float(&)[VECTOR]) { return u32(mask[first / 8]); },
              [&](int id, float logit) { best_other = id < first_timestamp ? fmaxf(best_other, logit) : best_other; });
  best_other = reduce_block(best_other, [](float a, float b) { return fmaxf(a, b); });
  float odds = 0;
  for (int id = first_timestamp + threadIdx.x; id < VOCAB; id += THREADS)
    if (mask[id / 8] >> id % 8 & 1) odds += __expf(float(*logits.at(id)) - best_other);
  if (!(reduce_block(odds, [](float a, float b) { return a + b; }) > 1)) return;
  for (int byte = threadIdx.x; 8 * byte < first_timestamp; byte += THREADS)
    mask[byte] &= 0xff << min(first_timestamp - 8 * byte, 8);
}
EXPORT(prefer_timestamps, THREADS, 0)
