// Turns a step that has sampled into the input of a draft head: each row gets the id of the token after its own, and a
// copy of the model's features. One block takes a row, and each thread 16 bytes at a time.
#include "common/common.cuh"

// The host says where the features lie, since a step with adapters leaves them in another place than one without. Among
// `next_ids`, the complement of d stands for the step's draw d.
extern "C" __global__ void shift_tokens(Token* tokens, Element* features, int width, const Counts* counts,
                                        const Element* const* source, const int* next_ids, const int* sampled_ids) {
  if (blockIdx.x >= counts->tokens) return;
  if (threadIdx.x == 0) {
    const int id = next_ids[blockIdx.x];
    tokens[blockIdx.x].id = id < 0 ? sampled_ids[~id] : id;
  }
  const u64 first = u64(blockIdx.x) * width;
  for (int i = threadIdx.x * VECTOR; i < width; i += blockDim.x * VECTOR)
    store(features + first + i, load(*source + first + i));
}
EXPORT(shift_tokens, 256, 0)
