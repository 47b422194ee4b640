// Finishes the outputs in place. A delta net norms each head and then gates it. Mamba2 gates, and norms each group.
//
// A block takes one token. A team of lanes takes the columns of one norm at a time, and keeps them in registers.
#include "recurrent/recurrent.cuh"

constexpr int THREADS = 256, SIZE = IS_DELTA ? VALUE_SIZE : GROUP_HEADS * VALUE_SIZE;
constexpr int LANES = SIZE % 256 ? 8 : 32, TURNS = SIZE / (LANES * 4);

extern "C" __global__ void __launch_bounds__(THREADS) gated_norm(const Layer layer, const Counts* counts) {
  if (leaves_early(blockIdx.x < counts->tokens)) return;
  await_previous_kernel();
  Element* row = layer.output + u64(blockIdx.x) * OUTPUT_WIDTH;
  for (int done = 0; done < OUTPUT_WIDTH; done += THREADS / LANES * SIZE) {
    const int first = done + threadIdx.x / LANES * SIZE + threadIdx.x % LANES * 4;
    const bool has_work = first < OUTPUT_WIDTH;
    float4 values[TURNS], gates[TURNS];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < TURNS; i++) {
      const int column = first + i * LANES * 4;
      values[i] = unpack(has_work ? load_four(row + column) : uint2{});
      gates[i] = unpack(has_work ? load_four(layer.input(blockIdx.x) + GATES_AT + column) : uint2{});
    }
#pragma unroll
    for (int i = 0; i < TURNS; i++) {
      const float4 gated = values[i] * activate(gates[i]), normed = IS_DELTA ? values[i] : gated;
      squares = dot(normed, normed, squares), values[i] = gated;
    }
    const float inverse = rsqrtf(sum_over<LANES>(squares) / SIZE + layer.eps);
#pragma unroll
    for (int i = 0; has_work && i < TURNS; i++) {
      const int column = first + i * LANES * 4;
      const uint2 scale = __ldg(reinterpret_cast<const uint2*>(layer.norm_scale + (IS_DELTA ? column % SIZE : column)));
      *reinterpret_cast<uint2*>(row + column) = pack(values[i] * inverse * unpack(scale));
    }
  }
}
EXPORT(gated_norm, THREADS, 0)
