// Norms and rotates the heads of packed texts in place. A block takes one token.
#include "attention/rope.cuh"

extern "C" __global__ void __launch_bounds__(256)
rotate(Element* qkv, RotationConstants constants, const int* num_tokens, const int* positions) {
  if (blockIdx.x >= *num_tokens) return;
  __shared__ Rotation rotation;
  rotation.prepare(constants, positions[blockIdx.x]);
  Element* row = qkv + u64(blockIdx.x) * ALL_HEADS * HEAD_SIZE;
  rotation.apply(row, constants.eps, [&](int head, int dimension, const float (&values)[VECTOR]) {
    if (NORMS_VALUES || head < NUM_HEADS + NUM_KV_HEADS) store(row + head * HEAD_SIZE + dimension, pack(values));
  });
}
EXPORT(rotate, 256, 0)
