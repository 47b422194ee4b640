// Attention to the encoder's output. The grid is (heads, tokens), so that neighbouring blocks read the same rows.
// A layer's cache is [rows, (keys, values), heads, head size], and the rows of an input lie together.
#include "encoder_decoder/one_query.cuh"

struct InputRows {
  int first, count;
};

struct CrossContext {
  static constexpr int TO_VALUE = WIDTH;
  const Element* keys;
  float scale_log2;

  __device__ const Element* key(int row) const { return keys + u64(row) * 2 * WIDTH; }
  __device__ float score(int, float dot) const { return dot * scale_log2; }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
cross_attention(Element* output, const Element* queries, float scale_log2, const Counts* counts,
                const InputRows* input_of_token, const Element* cache) {
  if (leaves_early(blockIdx.y < counts->tokens)) return;
  const InputRows rows = input_of_token[blockIdx.y];
  const CrossContext context{cache + u64(rows.first) * 2 * WIDTH + blockIdx.x * HEAD_SIZE, scale_log2};
  const u64 head = u64(blockIdx.y) * WIDTH + blockIdx.x * HEAD_SIZE;
  await_previous_kernel();
  attend_one_query(output + head, queries + head, context, rows.count);
}
EXPORT(cross_attention, THREADS, 0)
