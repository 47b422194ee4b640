// A grouped matmul for experts that get few tokens each, where all that counts is keeping the weights streaming.
//
// A block takes up to 8 choices of one expert. Each of its four warps streams one band of that expert's weights, or a
// part of a band's columns, as stream.cuh describes. Blocks are laid out as (tile, bands), so that the tiles of one
// expert run together and share its weights in L2.
#include "moe/stream.cuh"

constexpr int TILE = 8, WARPS = 4, THREADS = 32 * WARPS, RESIDENT = 4;
constexpr int DEPTH = Weights::BITS == 16 ? 6 : Weights::BITS == 8 ? 4 : 3;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
grouped_matmul(const __grid_constant__ Matmul matmul, const Lists lists, int log_splits) {
  let_next_kernel_start();
  await_previous_kernel();
  const Tile tile = Tiles<TILE, 1>(lists.lengths).find(blockIdx.x);
  if (!tile.count) return;
  const int g = threadIdx.x % 32 / 4, band = blockIdx.y * WARPS + threadIdx.x / 32 >> log_splits;
  const int choice = g < tile.count ? lists.of(tile.expert)[tile.first + g] : -1;
  multiply_band<WARPS, DEPTH, 1>(matmul, tile.expert, band, choice, log_splits, [] {});
}
EXPORT(grouped_matmul, THREADS, 0)
