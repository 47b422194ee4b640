// Turns the packed words and the scales of a weight into the 16-bit operands of an mma or a wgmma.
//
// models/quantization/gpu_formats.py describes the layouts. `data` is row-major in every format. The scales of a band
// of 16 rows in one group of columns are a record, and a band's records follow each other. The operands have their
// group's scale in them, and a row's product must still be multiplied by `row_factor`.
#pragma once
#include "common/common.cuh"

enum Format { DENSE, FP8_ROWS, FP8_BLOCKS, INT4, INT4_ZEROS, MXFP4, NVFP4 };  // In the order of formats.py beside this.

__device__ inline Pair as_pair(u32 bits) { return *reinterpret_cast<const Pair*>(&bits); }
__device__ inline u32 bits_of(Pair pair) { return *reinterpret_cast<const u32*>(&pair); }
__device__ inline u32 times(u32 pair, u32 factors) { return bits_of(__hmul2(as_pair(pair), as_pair(factors))); }
__device__ inline u32 times_less(u32 pair, u32 factors, u32 less) {
  return bits_of(__hfma2(as_pair(pair), as_pair(factors), __hneg2(as_pair(less))));
}
__device__ constexpr u32 twice(u32 half) { return half * 0x10001; }

// The exponent of an Element has this bias, and starts at this bit.
constexpr int EXPONENT_BIAS = IS_BF16 ? 127 : 15, MANTISSA_BITS = IS_BF16 ? 7 : 10;
__device__ constexpr u32 powers_of_two(int exponent) { return twice(EXPONENT_BIAS + exponent << MANTISSA_BITS); }

// A small float is widened by moving its bits to where its exponent ends with an Element's. That leaves it too small
// by the difference of their biases, which is 2 to the power of these.
constexpr int E4M3_SHORTFALL = EXPONENT_BIAS - 7, E2M1_SHORTFALL = EXPONENT_BIAS - 1;

// Widens one half of a word of e4m3 bytes. `prmt` extends each byte's sign.
__device__ inline u32 widen_e4m3(u32 word, int half) {
  u32 bits;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bits) : "r"(word), "r"(half ? 0xB3A2 : 0x9180));
  return IS_BF16 ? bits << 4 & 0x87F087F0 : bits << 7 & 0xBF80BF80;
}

// The bits of an integer below 256, read as an Element, are that integer made too small by 2 to the power of this.
constexpr int INTEGER_SHORTFALL = EXPONENT_BIAS + MANTISSA_BITS - 1;

// Frees nibbles j and j + 4 of a word where they lie in their bytes, so the odd ones are 16 times too large.
__device__ inline u32 mask_nibbles(u32 word, int j) { return word >> j / 2 * 8 & twice(15 << j % 2 * 4); }

// Widens nibbles j and j + 4 of a word of e2m1. In bfloat16 the two shifted copies lie apart, so one product makes both.
__device__ inline u32 widen_e2m1(u32 word, int j) {
  const int at = j % 2 * 4;
  const u32 nibbles = mask_nibbles(word, j);
  if (IS_BF16) return nibbles * (0x1040 >> at) & twice(0x81C0);
  return (nibbles << 12 - at | nibbles << 9 - at) & twice(0x8E00);
}

// A weight in global memory. A record covers GROUP_COLUMNS columns, and in block FP8 it serves BLOCK_ROWS rows.
template <int FORMAT, int GROUP_COLUMNS, int BLOCK_ROWS>
struct PackedMatrix {
  static constexpr bool IS_INT4 = FORMAT == INT4 || FORMAT == INT4_ZEROS;
  static constexpr int BITS = FORMAT == DENSE ? 16 : FORMAT <= FP8_BLOCKS ? 8 : 4;
  // The columns in 16 bytes, and the vectors of Elements that they make.
  static constexpr int LOADED = 128 / BITS, PARTS = LOADED / VECTOR;
  static constexpr int RECORD_BYTES =
      FORMAT <= FP8_ROWS ? 0 : FORMAT == FP8_BLOCKS ? 4 : FORMAT == INT4 ? 32 : FORMAT == INT4_ZEROS ? 48 : 16;
  // 4-bit operands stay too small by 2 to the power of this, since their whole shortfall would overflow the scale.
  static constexpr int LEFT_OVER = FORMAT == NVFP4 ? 8 : BITS == 4 && IS_BF16 ? 32 : 0;

  const unsigned char *data, *records;
  const float* row_scales;  // Only FP8_ROWS and NVFP4 have them.
  int width;

  // A row's share of a record, as it was loaded. Nothing is computed from it, so the load can stay in flight.
  struct StoredScale {
    u32 scale, zero;
  };

  // What decodes a row's columns in one group.
  struct Scale {
    u32 factors, zeros, odd_factors;  // Each is a pair of Elements. Only INT4 has the last two.

    // With 4 bits, returns the pair in nibbles j and j + 4 of a word. With 8, it returns the word's half j.
    __device__ u32 pair(u32 word, int j) const {
      if (BITS == 8) return times(widen_e4m3(word, j), factors);
      if (IS_INT4 && IS_BF16) return times_less(mask_nibbles(word, j), j % 2 ? odd_factors : factors, zeros);
      if (IS_INT4) {  // The last bit of this power of two is worth 1, and `zeros` has it too.
        u32 integers;  // The compiler would spend two instructions on (a & b) | c, as two of them are constants.
        asm("lop3.b32 %0, %1, %2, %3, 0xEA;"
            : "=r"(integers) : "r"(word >> 4 * j), "n"(twice(15)), "n"(powers_of_two(MANTISSA_BITS)));
        return times(bits_of(__hsub2(as_pair(integers), as_pair(zeros))), factors);
      }
      const u32 widened = widen_e2m1(word, j);
      return times(FORMAT == MXFP4 && !IS_BF16 ? times(widened, powers_of_two(E2M1_SHORTFALL)) : widened, factors);
    }
  };

  __device__ static constexpr u32 bytes_of(u32 columns) { return columns * BITS / 8; }
  __device__ const unsigned char* row_data(int row) const { return data + u64(row) * bytes_of(width); }

  // The record of a row's band, for the group that holds `column`.
  __device__ const unsigned char* record(int row, int column) const {
    const u32 groups = (u32(width) + GROUP_COLUMNS - 1) / GROUP_COLUMNS;
    const u32 first = FORMAT == FP8_BLOCKS ? u32(row) / BLOCK_ROWS * ((groups + 3) / 4 * 4) : u32(row) / 16 * groups;
    return records + u64(first + u32(column) / GROUP_COLUMNS) * RECORD_BYTES;
  }

  // The record may be in global or in shared memory.
  __device__ static StoredScale read_scale(const unsigned char* record, int row) {
    const int place = (row & 7) * 2 + (row >> 3 & 1);
    if (FORMAT <= FP8_ROWS) return {};
    if (FORMAT == FP8_BLOCKS) return {*reinterpret_cast<const u32*>(record)};
    if (!IS_INT4) return {record[place]};
    return {reinterpret_cast<const unsigned short*>(record)[place], FORMAT == INT4_ZEROS ? record[32 + place] : 8u};
  }

  __device__ static Scale prepare(StoredScale stored) {
    if (IS_INT4 && IS_BF16) {  // One FMA decodes a pair. It rounds zero * scale, by a 32nd of the scale at most.
      const u32 factors = twice(stored.scale) + twice(INTEGER_SHORTFALL - LEFT_OVER << MANTISSA_BITS);
      return {factors, times(twice(stored.zero), factors), factors - twice(4 << MANTISSA_BITS)};
    }
    if (IS_INT4) return {twice(stored.scale), twice(stored.zero) + powers_of_two(MANTISSA_BITS)};
    if (FORMAT == FP8_BLOCKS) {
      const float factor = __uint_as_float(stored.scale) * __int_as_float(127 + E4M3_SHORTFALL << 23);
      return {pack(factor, factor)};
    }
    if (FORMAT == NVFP4) {  // Its scales are never negative.
      const u32 exact = times(stored.scale * twice(1 << MANTISSA_BITS - 3), powers_of_two(E4M3_SHORTFALL));
      return {times(exact, powers_of_two(E2M1_SHORTFALL - LEFT_OVER))};
    }
    if (FORMAT == MXFP4 && IS_BF16) return {(stored.scale + E2M1_SHORTFALL - LEFT_OVER) * twice(1 << MANTISSA_BITS)};
    if (FORMAT == MXFP4) return {pack(__uint_as_float(stored.scale << 23), __uint_as_float(stored.scale << 23))};
    return {powers_of_two(E4M3_SHORTFALL)};
  }

  __device__ float row_factor(int row) const {
    return (FORMAT == FP8_ROWS || FORMAT == NVFP4 ? row_scales[row] : 1.f) * float(1ull << LEFT_OVER);
  }

  // LOADED columns of a row, with their scales. All zeros stand for columns of zeros.
  struct Chunk {
    static constexpr int SCALES = GROUP_COLUMNS < LOADED ? LOADED / GROUP_COLUMNS : 1;
    uint4 bits;
    StoredScale scales[SCALES];

    // Returns the columns from 8 * part on, in their order.
    __device__ uint4 elements(int part) const {
      if (FORMAT == DENSE) return bits;
      const Scale s = prepare(part * SCALES < PARTS ? scales[0] : scales[SCALES - 1]);
      if (BITS == 4) return {s.pair(bits.x, part), s.pair(bits.y, part), s.pair(bits.z, part), s.pair(bits.w, part)};
      const u32 early = part ? bits.z : bits.x, late = part ? bits.w : bits.y;
      return {s.pair(early, 0), s.pair(early, 1), s.pair(late, 0), s.pair(late, 1)};
    }
  };

  // Streams a chunk from global memory. It lies `ahead` of `column`, whose bytes are at `from`, and may be past the
  // row's end. Both are multiples of LOADED. Chunks that are a constant `ahead` share the work of finding them.
  template <uint4 LOAD(const void*) = load_once>
  __device__ Chunk fetch_ahead(const unsigned char* from, int row, int column, int ahead) const {
    const bool is_valid = column + ahead < width;
    const unsigned char* scales = record(row, column + ahead % GROUP_COLUMNS) + ahead / GROUP_COLUMNS * RECORD_BYTES;
    Chunk chunk{is_valid ? LOAD(from + bytes_of(ahead)) : uint4{}};
#pragma unroll
    for (int i = 0; i < Chunk::SCALES; i++)
      if (is_valid) chunk.scales[i] = read_scale(scales + i * RECORD_BYTES, row);
    return chunk;
  }

  __device__ Chunk fetch(int row, int column) const { return fetch_ahead(row_data(row) + bytes_of(column), row, column, 0); }
};
