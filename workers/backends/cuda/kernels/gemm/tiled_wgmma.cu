// A GEMM for large steps with Hopper's wgmma. It computes what skinny_mma.cu does. With FP8 weights the tokens are FP8 too.
//
// A tile is 128 tokens against ROWS rows of weights, of which half are rows of `up` if it is gated. One block stays on
// each multiprocessor, and takes tile after tile. A turn is 128 bytes of every row. Two warpgroups multiply, 64 tokens
// each, and two further warps have TMA fill a ring of stages, with zeros past any edge. The grid is (2, clusters): the
// two blocks of a cluster take the same rows against different tokens, and each fetches half of the rows for both.
//
// A tile's outputs are made during the first turns of the next, a slice in each, so the tensor cores never wait for them.
//
// The compiler defines ROWS, IS_FP8, IS_GATED, ACTIVATION, HAS_BIAS, HAS_ADDEND and PREPARING_TURNS. A tile has at least
// that many turns after those of the slices.
#include "common/shared_memory.cuh"
#include "common/wgmma_gemm.cuh"
#include "gemm/persistent.cuh"
#include "gemm/tiled_epilogue.cuh"

constexpr int WARPS = 8, THREADS = 32 * (WARPS + 4), CLUSTER = 2, TOKENS = 16 * WARPS, COLUMNS = IS_FP8 ? 128 : 64;
constexpr int TOGETHER = 8;       // The GPU then works on about as many rows as tokens, which spares the most reads.
constexpr int ADDENDS_AHEAD = 2;  // An addend is fetched this many slices before its own.

// Shared memory has the stages as [rows, then tokens][COLUMNS], the warps' RowTerms, and the barriers.
constexpr int WEIGHT_BYTES = ROWS * PANEL_ROW_BYTES, STAGE_BYTES = WEIGHT_BYTES + TOKENS * PANEL_ROW_BYTES;
constexpr int STAGES = ROWS > 192 ? 4 : 5, TERMS_AT = STAGES * STAGE_BYTES, BARRIERS_AT = TERMS_AT + WARPS * sizeof(RowTerms);
using StageRing = Ring<STAGES>;

// Unlike arrive_in_cluster, it also orders the arrivals that a thread has sent to the other block's barriers.
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The tiles of tokens are those of whole clusters.
struct Tiles {
  u32 row_tiles, token_tiles, turns;

  template <class Visit>
  __device__ void for_own(Visit visit) const {
    for (u32 tile = blockIdx.y; tile < row_tiles * token_tiles; tile += gridDim.y) {
      const uint2 place = place_of<TOGETHER>(tile, row_tiles, token_tiles);
      visit(Corner{int(place.x * OUTPUTS), int((place.y * CLUSTER + blockIdx.x) * TOKENS)});
    }
  }

  // Calls `copy(stage, tile, column, filled)` for each turn, once its stage is empty in both blocks.
  template <class Copy>
  __device__ void fill(StageRing ring, int bytes, Copy copy) const {
    for_own([&](Corner tile) {
      for (u32 turn = 0; turn < turns; turn++, ring.advance()) {
        ring.await_emptied();
        ring.filled().arrive_expecting(bytes);
        copy(shared_address(ring.stage * STAGE_BYTES), tile, turn * COLUMNS, ring.filled());
      }
    });
  }
};

__device__ inline void compute(const Tiles& tiles, StageRing ring, const Epilogue& epilogue, int warp, int lane) {
  Products before{};
  uint4 addends[SLICES];
  tiles.for_own([&](Corner tile) {
    float c[SUMS][4] = {};
    Barrier in_use{};
    auto release = [&] {
      if (lane < CLUSTER) in_use.arrive_in(lane);
    };
    // Starts a turn's products, and waits for those of the turn before.
    auto start_turn = [&](bool is_first) {
      // The shuffle tells the compiler that all lanes agree, which keeps the descriptors in uniform registers.
      const u32 stage = __shfl_sync(ALL_LANES, shared_address(ring.stage * STAGE_BYTES), 0);
      ring.await_filled();
      start_panel_product(c, stage + WEIGHT_BYTES + warp / 4 * 64 * PANEL_ROW_BYTES, stage);
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (!is_first) release();
      in_use = ring.emptied();
      ring.advance();
    };

#pragma unroll
    for (int slice = 0; slice < ADDENDS_AHEAD; slice++) addends[slice] = before.fetch(epilogue.terms.addend, slice);
    pin(c);
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
      start_turn(slice == 0);
      before.finish(epilogue, slice, addends[slice]);
      if (const int later = slice + ADDENDS_AHEAD; later < SLICES) addends[later] = before.fetch(epilogue.terms.addend, later);
    }
#pragma unroll 1
    for (u32 turn = SLICES; turn < tiles.turns; turn++) {
      start_turn(false);
      if (turn + PREPARING_TURNS == tiles.turns) epilogue.prepare(tile);
    }
    await_product<0>(c);
    release();
    before.take(c, epilogue, tile);
  });
#pragma unroll
  for (int slice = 0; slice < SLICES; slice++) addends[slice] = before.fetch(epilogue.terms.addend, slice);
#pragma unroll
  for (int slice = 0; slice < SLICES; slice++) before.finish(epilogue, slice, addends[slice]);
}

// Unless it is gated, `up` is `weight` again.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
tiled_gemm(Element* output, const __grid_constant__ Matrix x, const __grid_constant__ Matrix weight,
           const __grid_constant__ Matrix up, const float* token_scales, const float* scales, const Element* bias,
           const Element* addend, const float* up_scales, const Element* up_bias, const Element* up_addend,
           const Tiles tiles, int num_tokens, int num_outputs, int ends_subgraph) {
  if (!ends_subgraph) let_next_kernel_start();  // See skinny_wgmma.cu.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const StageRing ring{shared_address(BARRIERS_AT)};
  ring.open(2, CLUSTER * WARPS);
  sync_cluster();

  if (warp >= WARPS) {
    lower_registers<40>();
    if (warp == WARPS && lane == 0) {  // The weights need not wait for the kernel before.
      const Matrix& own = blockIdx.x ? up : weight;
      const int row = blockIdx.x * (ROWS / CLUSTER);
      tiles.fill(ring, WEIGHT_BYTES, [&](u32 stage, Corner tile, int column, Barrier filled) {
        own.share_box(stage + row * PANEL_ROW_BYTES, tile.output + row % OUTPUTS, column, filled, (1 << CLUSTER) - 1);
      });
    } else if (warp == WARPS + 1 && lane == 0) {
      x.prefetch_map();
      await_previous_kernel();
      tiles.fill(ring, STAGE_BYTES - WEIGHT_BYTES, [&](u32 stage, Corner tile, int column, Barrier filled) {
        x.copy_box(stage + WEIGHT_BYTES, tile.token, column, filled);
      });
    }
    __syncwarp();
    sync_cluster();
  } else {
    raise_registers<232>();
    await_previous_kernel();
    RowTerms& of_rows = reinterpret_cast<RowTerms*>(shared + TERMS_AT)[warp];
    const Terms terms{scales, bias, addend}, up_terms{up_scales, up_bias, up_addend};
    compute(tiles, ring, {output, token_scales, terms, up_terms, num_tokens, num_outputs, of_rows}, warp, lane);
    sync_cluster();  // No block may leave while the other still arrives at its barriers.
  }
}
EXPORT(tiled_gemm, THREADS, BARRIERS_AT + StageRing::BARRIER_BYTES)
