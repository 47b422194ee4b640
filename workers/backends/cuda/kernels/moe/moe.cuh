// What the kernels of a mixture of experts share. The compiler defines OWN_EXPERTS (on this rank), PER_TOKEN and
// HAS_SHARED. A shared expert counts as one more own expert, which every token chooses in its last place.
//
// A choice is one of a token's experts, and is numbered token * PLACES + place. Routing lists the choices of each
// own expert, two grouped matmuls compute one row for each choice, and a last kernel sums each token's rows. The order
// within a list depends on timing, but no row depends on that order, so the results never vary.
#pragma once
#include "common/common.cuh"

constexpr int PLACES = PER_TOKEN + HAS_SHARED, LISTS = OWN_EXPERTS + HAS_SHARED;
constexpr int ELSEWHERE = -1;

struct alignas(8) Choice {
  float share;
  int expert;  // Counted among the own ones, or ELSEWHERE.
};

__device__ inline bool is_shared(int expert) { return HAS_SHARED && expert == OWN_EXPERTS; }

struct Lists {
  int *lengths, *choices;  // [LISTS], and [LISTS][capacity].
  int capacity;

  __device__ int* of(int expert) const { return choices + expert * capacity; }
};

// Some consecutive choices in one expert's list.
struct Tile {
  int expert, first, count;
  bool is_whole_list;
};

// Cuts every list into the fewest tiles of up to UNITS x UNIT choices, of nearly equal numbers of units.
// It is for a whole warp: each lane goes through a run of experts.
template <int UNIT, int UNITS>
struct Tiles {
  static constexpr int RUN = (LISTS + 31) / 32;
  const int* lengths;
  int before;  // The tiles of earlier lanes.

  __device__ static int tiles_in(u32 length) { return (length + UNIT * UNITS - 1) / (UNIT * UNITS); }
  __device__ static int own_expert(int i) { return threadIdx.x % 32 * RUN + i; }
  __device__ int own_length(int i) const { return own_expert(i) < LISTS ? lengths[own_expert(i)] : 0; }

  __device__ explicit Tiles(const int* lengths) : lengths(lengths) {
    int tiles = 0;
#pragma unroll
    for (int i = 0; i < RUN; i++) tiles += tiles_in(own_length(i));
    int through = tiles;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int earlier = __shfl_up_sync(ALL_LANES, through, step);
      if (threadIdx.x % 32 >= step) through += earlier;
    }
    before = through - tiles;
  }

  // Past the last tile, the result is empty.
  __device__ Tile find(int index) const {
    u32 expert = 0, nth = 0, length = 0;
    index -= before;
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      const int own = own_length(i);
      if (index >= 0 && index < tiles_in(own)) expert = own_expert(i), nth = index, length = own;
      index -= tiles_in(own);
    }
    // At most one lane has found it, and the others hold zeros.
    expert = __reduce_max_sync(ALL_LANES, expert), nth = __reduce_max_sync(ALL_LANES, nth);
    length = __reduce_max_sync(ALL_LANES, length);
    const u32 tiles = max(tiles_in(length), 1), units = (length + UNIT - 1) / UNIT;
    const u32 first = UNITS == 1 ? nth : nth * units / tiles, end = UNITS == 1 ? nth + 1 : (nth + 1) * units / tiles;
    return {int(expert), int(first * UNIT), int(min(end * UNIT, length) - first * UNIT), tiles == 1};
  }
};
