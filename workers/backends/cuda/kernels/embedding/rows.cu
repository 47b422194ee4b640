// Kernels that copy rows: one block for each row of the bucket, and 16 bytes for each thread.
#include "common/common.cuh"

// Rows of padding, and tokens of another rank's vocabulary, become zeros.
extern "C" __global__ void embed(Element* output, const Element* table, int width, int first_id, int num_ids,
                                 const Counts* counts, const Token* tokens, const int* last_sampled) {
  let_next_kernel_start();
  int own = -1;
  if (blockIdx.x < counts->tokens) {
    const Token token = tokens[blockIdx.x];
    own = (token.id == IN_FLIGHT ? last_sampled[token.slot] : token.id) - first_id;
  }
  const bool is_own = own >= 0 && own < num_ids;
  for (int i = threadIdx.x * VECTOR; i < width; i += blockDim.x * VECTOR)
    store(output + u64(blockIdx.x) * width + i, is_own ? load(table + u64(own) * width + i) : uint4{});
}
EXPORT(embed, 256, 0)

extern "C" __global__ void gather_head_rows(Element* gathered, const Element* whole, int width, const Counts* counts,
                                            const int* rows) {
  if (leaves_early(blockIdx.x < counts->head_rows)) return;
  const Element* from = whole + u64(rows[blockIdx.x]) * width;
  await_previous_kernel();
  for (int i = threadIdx.x * VECTOR; i < width; i += blockDim.x * VECTOR)
    store(gathered + u64(blockIdx.x) * width + i, load(from + i));
}
EXPORT(gather_head_rows, 256, 0)

// Gives each token the row of its position. Rows of padding become zeros.
extern "C" __global__ void look_up(Element* output, const Element* table, int width, const Counts* counts,
                                   const Token* tokens) {
  const int row = blockIdx.x < counts->tokens ? tokens[blockIdx.x].position : -1;
  for (int i = threadIdx.x * VECTOR; i < width; i += blockDim.x * VECTOR)
    store(output + u64(blockIdx.x) * width + i, row >= 0 ? load(table + u64(row) * width + i) : uint4{});
}
EXPORT(look_up, 128, 0)
