// How a warp of gemm_wgmma.cu computes its share of a task: two bands of 16 rows, against all of the task's choices.
//
// The weights are the first operand of wgmma and the choices the second, so a product is only as wide as its tile. A
// warpgroup has two products of 64 rows. 4-bit weights are widened in registers, and others are read where they lie.
#pragma once
#include "moe/ring.cuh"

#define NAMES_96 NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49"
#define NAMES_160 NAMES_128 ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81"
#define SUMS_96(i) SUMS_64(i), SUMS_32(i + 8)
#define SUMS_160(i) SUMS_128(i), SUMS_32(i + 16)
START_PRODUCT(96) START_PRODUCT(160)
START_REGISTER_PRODUCT(96, "%50, %51, %52, %53")

struct WarpProducts {
  // With no gate a warp has 32 rows in a run, which makes its stores longer. So products that read their weights from
  // shared memory then take turns at each 8 rows.
  static constexpr bool TAKE_TURNS = !IS_GATED && !IS_4_BIT;
  static constexpr float LEAST_SCALE = 1e-15f;

  const int warp, lane = threadIdx.x % 32;
  float sums[2][TILE / 8][4] = {};
  float block_scales[2] = {1, 1};  // What each band's sums must still be multiplied by.

  __device__ int first_row(int band) const {
    return IS_GATED ? warp / 4 * 128 + 64 * band + warp % 4 * 16 : 32 * warp + 16 * band;
  }

  // For row 8 * half + lane / 4 of a band, and choice 8 * eight + 2 * (lane % 4) + odd.
  __device__ float& sum(int band, int half, int eight, int odd) {
    return TAKE_TURNS ? sums[half][eight][2 * band + odd] : sums[band][eight][2 * half + odd];
  }

  // Goes through a task's stages with products of the least width that covers `count` choices.
  template <int WIDTH = UNIT, class Meanwhile>
  __device__ void multiply(int count, u32 first_turn, u32 end, Meanwhile meanwhile) {
    if constexpr (WIDTH < TILE)
      if (count > WIDTH) return multiply<WIDTH + UNIT>(count, first_turn, end, meanwhile);
#pragma unroll 1
    for (u32 turn = first_turn; turn < end; turn++) {
      const Stage stage{turn};
      stage.await_filled();
      if constexpr (WEIGHT_FORMAT == FP8_BLOCKS) rescale<WIDTH>(stage);
      pin(product<WIDTH>(0)), pin(product<WIDTH>(1));
      if constexpr (IS_4_BIT) start_widened<WIDTH>(stage);
      else start_in_place<WIDTH>(stage);
      if (turn == first_turn) meanwhile();
      await_product<0>(product<WIDTH>(0)), pin(product<WIDTH>(1));
      stage.release();
    }
  }

 private:
  template <int WIDTH>
  using Product = float[WIDTH / 8][4];

  template <int WIDTH>
  __device__ Product<WIDTH>& product(int which) { return reinterpret_cast<Product<WIDTH>&>(sums[which]); }

  // The sums are kept in units of the latest block's scale, so tensor cores add to them and one set is enough.
  // The price is that a whole row is summed with the fewer bits that FP8 tensor cores keep.
  template <int WIDTH>
  __device__ void rescale(Stage stage) {
#pragma unroll
    for (int band = 0; band < 2; band++) {
      const float stored = *reinterpret_cast<const float*>(stage.records(first_row(band)));
      const float scale = fabsf(stored) < LEAST_SCALE ? LEAST_SCALE : stored;
      const float ratio = __fdividef(block_scales[band], scale);
      block_scales[band] = scale;
#pragma unroll
      for (int i = 0; i < WIDTH / 2; i++) sum(band, i / 2 % 2, i / 4, i % 2) *= ratio;
    }
  }

  template <int WIDTH>
  __device__ void start_in_place(Stage stage) {
    constexpr int APART = (TAKE_TURNS ? 8 : 64) * PANEL_ROW_BYTES;
    constexpr u64 SKIPS_8_ROWS = u64(TAKE_TURNS ? 8 * PANEL_ROW_BYTES / 16 : 0) << 32;
    const u64 weights = describe(stage.weights(warp / 4 * 128)) + SKIPS_8_ROWS, inputs = describe(stage.inputs(0));
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int at = 0; at < PANEL_ROW_BYTES; at += 32)
#pragma unroll
      for (int which = 0; which < 2; which++)
        start_product(product<WIDTH>(which), advanced(weights, which * APART + at), advanced(inputs, at));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  // The lane's part of 32 columns of both bands. Product i takes band i % 2 in the 16 columns i / 2.
  struct Packed {
    uint4 words;
    Weights::StoredScale scales[4][2];  // [product][half]
  };

  __device__ Packed read_packed(Stage stage, int chunk) const {
    const int pointed = first_row(lane / 16) + lane % 16;
    Packed packed{load_matrices(stage.weights(pointed) + (chunk ^ pointed / 2 % 4) * 16)};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int group = (32 * chunk + i / 2 * 16) / WEIGHT_GROUP;
      const unsigned char* record = stage.records(first_row(i % 2)) + group * Weights::RECORD_BYTES;
      packed.scales[i][0] = Weights::read_scale(record, lane / 4);
      packed.scales[i][1] = Weights::read_scale(record, lane / 4 + 8);
    }
    return packed;
  }

  // Each 32 columns are widened while the products of those before them run.
  template <int WIDTH>
  __device__ void start_widened(Stage stage) {
    const u64 inputs = describe(stage.inputs(0));
    Packed next = read_packed(stage, 0);
#pragma unroll
    for (int chunk = 0; chunk < COLUMNS / 32; chunk++) {
      const int at = chunk / 2 * TILE * PANEL_ROW_BYTES + chunk % 2 * 64;
      const Packed packed = next;
      if (chunk + 1 < COLUMNS / 32) next = read_packed(stage, chunk + 1);
      uint4 widened[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int j = i / 2 * 2;
        const Weights::Scale low = Weights::prepare(packed.scales[i][0]), high = Weights::prepare(packed.scales[i][1]);
        const u32 lows = i % 2 ? packed.words.z : packed.words.x, highs = i % 2 ? packed.words.w : packed.words.y;
        widened[i] = {low.pair(lows, j), high.pair(highs, j), low.pair(lows, j + 1), high.pair(highs, j + 1)};
      }
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int i = 0; i < 4; i++) start_product(product<WIDTH>(i % 2), widened[i], advanced(inputs, at + i / 2 * 32));
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      if (chunk + 1 < COLUMNS / 32) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    }
  }
};
