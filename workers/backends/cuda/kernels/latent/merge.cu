// Merges the partial results of the rows whose context was split.
//
// A block takes one task at a time, and a warp 64 of its columns. With many pieces a task is one row, and each quarter
// of the warp takes every fourth piece. With few it is four rows, one for each quarter.
#include "latent/work.cuh"

constexpr int THREADS = MIXED_WIDTH / 2, AT_ONCE = 4;  // FEW_PIECES in latent_work.py is AT_ONCE.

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
  const int quarter = threadIdx.x % 32 / 8, column = threadIdx.x / 32 * 64 + threadIdx.x % 8 * VECTOR;
  if (leaves_early(blockIdx.x < num_tasks)) return;
  for (int task = blockIdx.x; task < num_tasks; task += gridDim.x) {
    const Merge own = merges[task % count];
    const bool has_few = own.num_pieces <= AT_ONCE;
    const int first_row = task / count * (has_few ? 4 : 1), stride = has_few ? 1 : 4;
    if (first_row >= own.num_rows) continue;
    const int row = min(first_row + has_few * quarter, own.num_rows - 1);
    await_previous_kernel();
    Sum sum{{}, -1e30f, 0};
    for (int first = has_few ? 0 : quarter; first < own.num_pieces; first += stride * AT_ONCE) {
      uint4 vectors[AT_ONCE];
      float log_totals[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const int from = own.first_partial + min(first + stride * i, own.num_pieces - 1) * ROWS + row;
        vectors[i] = load(partials.mixed + from * MIXED_WIDTH + column), log_totals[i] = partials.log_totals[from];
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        Sum piece{{}, first + stride * i < own.num_pieces ? log_totals[i] : MINUS_INFINITY, 1};
        unpack(vectors[i], piece.values);
        sum.add(piece);
      }
    }
    if (!has_few) sum.add(sum.of_lane(8)), sum.add(sum.of_lane(16));
#pragma unroll
    for (float& each : sum.values) each = __fdividef(each, sum.total);
    if (first_row + quarter == row) store(mixed + u64(own.first_row + row) * MIXED_WIDTH + column, pack(sum.values));
  }
}
EXPORT(merge, THREADS, 0)
