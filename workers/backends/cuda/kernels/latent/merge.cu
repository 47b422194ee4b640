// Merges the partial results of the rows whose context was split.
//
// A thread sums one vector of a row. Each read waits for the one before, so with many pieces a warp's lanes form 4 or 16
// teams, which take turns at the pieces and then add their sums up. A block takes one task at a time, which is four
// rows divided by the number of teams.
#include "latent/work.cuh"

constexpr int THREADS = MIXED_WIDTH / 2, AT_ONCE = 4;  // latent_work.py counts the teams as this file does.
constexpr int ROW_VECTORS = MIXED_WIDTH / VECTOR;

struct MergeCounts {
  int merges, tasks_per_merge;
};

// A sum of results, and the sum of their weights. Both are relative to `top`, the largest logarithm of a weight.
struct Sum {
  float values[VECTOR], top, total;

  __device__ void add(const Sum& other) {
    const float new_top = fmaxf(top, other.top), a = fast_exp2(top - new_top), b = fast_exp2(other.top - new_top);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[i] = a * values[i] + b * other.values[i];
    top = new_top, total = a * total + b * other.total;
  }

  __device__ Sum of_lane(int distance) const {
    Sum other{{}, __shfl_xor_sync(ALL_LANES, top, distance), __shfl_xor_sync(ALL_LANES, total, distance)};
#pragma unroll
    for (int i = 0; i < VECTOR; i++) other.values[i] = __shfl_xor_sync(ALL_LANES, values[i], distance);
    return other;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 4)
merge(Element* mixed, Partials partials, const MergeCounts* counts, const Merge* merges) {
  const int count = counts->merges, num_tasks = count * counts->tasks_per_merge;
  if (leaves_early(blockIdx.x < num_tasks)) return;
  for (int task = blockIdx.x; task < num_tasks; task += gridDim.x) {
    const Merge own = merges[task % count];
    const int team_bits = own.num_pieces > 4 * AT_ONCE ? 4 : own.num_pieces > AT_ONCE ? 2 : 0;
    const int teams = 1 << team_bits, lanes = 32 >> team_bits, team = threadIdx.x % 32 << team_bits >> 5;
    const u32 vector = (task / count * THREADS + threadIdx.x) / 32 * lanes + (threadIdx.x & lanes - 1);
    const int row = vector / ROW_VECTORS, column = vector % ROW_VECTORS * VECTOR;
    if (row >= own.num_rows) continue;  // A warp lies within one row.
    await_previous_kernel();
    Sum sum{{}, -1e30f, 0};
    for (int first = team; first < own.num_pieces; first += teams * AT_ONCE) {
      uint4 vectors[AT_ONCE];
      float log_totals[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const int from = own.first_partial + min(first + teams * i, own.num_pieces - 1) * ROWS + row;
        vectors[i] = load(partials.mixed + from * MIXED_WIDTH + column), log_totals[i] = partials.log_totals[from];
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        Sum piece{{}, first + teams * i < own.num_pieces ? log_totals[i] : MINUS_INFINITY, 1};
        unpack(vectors[i], piece.values);
        sum.add(piece);
      }
    }
    for (int distance = lanes; distance < 32; distance *= 2) sum.add(sum.of_lane(distance));
#pragma unroll
    for (float& each : sum.values) each = __fdividef(each, sum.total);
    if (team == 0) store(mixed + u64(own.first_row + row) * MIXED_WIDTH + column, pack(sum.values));
  }
}
EXPORT(merge, THREADS, 0)
