// What one block of the decode kernel works on: a few query tokens of one request, and one split of their context.
//
// A row is one query head of one token, and a band is the up to 8 rows that one warp holds. The compiler defines
// ITEM_TOKENS, the most tokens of an item. If those are several bands, the block's warps divide the bands among them and
// walk the same pages side by side, so that L1 serves all of them but the first.
//
// If the compiler defines SPECULATES as 1, the host knows only a bound of each position. An item then names its split by
// number, and the block finds the range from the step's tokens. That range may be empty.
#pragma once
#include "attention/layer.cuh"

constexpr int WARPS = 4, HEADS_PER_BLOCK = 8;
constexpr int WARPS_PER_PAGE = HEAD_SIZE > 256 ? 2 : 1, PAGES = WARPS / WARPS_PER_PAGE, STRIDE = PAGES * PAGE;
constexpr int BAND_TOKENS = ITEM_TOKENS > 1 && GROUP < HEADS_PER_BLOCK ? HEADS_PER_BLOCK / GROUP : 1;
constexpr int BAND_ROWS = BAND_TOKENS * GROUP, BANDS = ITEM_TOKENS / BAND_TOKENS;

// Positions or, in sparse attention, places in a token's list. Within a page, the window may hide those before `begin`.
struct Range {
  int begin, end;
};

// An indexer lists up to this many keys, of this many tokens each, and then the tokens after the last whole key.
struct Budget {
  int keys, key_tokens;
};

#if SPECULATES
struct DecodeItem {
  int row, slot, length;
  int first_split, num_splits;  // The items that share these tokens.

  __device__ int num_tokens() const { return ITEM_TOKENS > 1 ? length : 1; }

  // The base-2 logarithm of the number of bands, which is rounded up to a power of two.
  __device__ int band_bits() const { return (num_tokens() > BAND_TOKENS) + (num_tokens() > 2 * BAND_TOKENS); }

  __device__ Range range(const int* num_items, const Token* tokens, const AttentionLayer& layer, Budget budget) const {
    if (blockIdx.y >= *num_items) return {};
    const int first = seen_by(0, tokens, layer).begin, base = first & -PAGE;
    int end = seen_by(num_tokens() - 1, tokens, layer).end;
    if (IS_SPARSE) end = min(end / budget.key_tokens, budget.keys) * budget.key_tokens + end % budget.key_tokens;
    const int stride = STRIDE >> band_bits(), span = (u32(end - base - 1) / u32(num_splits * stride) + 1) * stride;
    const int begin = base + (blockIdx.y - first_split) * span;
    return {max(begin, first), min(begin + span, end)};
  }

  // What one of the item's tokens sees of its range.
  __device__ Range part(Range whole, int token, const Token* tokens, const AttentionLayer& layer) const {
    if (ITEM_TOKENS == 1) return whole;
    const Range seen = seen_by(min(token, length - 1), tokens, layer);
    return {seen.begin, min(seen.end, whole.end)};
  }

 private:
  __device__ Range seen_by(int token, const Token* tokens, const AttentionLayer& layer) const {
    const int position = tokens[row].position + token;
    return {max(0, position + 1 - layer.window), (layer.last_seen ? layer.last_seen[row + token] : position) + 1};
  }
};
#else
struct DecodeItem {
  int row, slot;
  Range whole;
  int first_split, num_splits;  // The items that share this token.

  __device__ int num_tokens() const { return 1; }
  __device__ int band_bits() const { return 0; }
  __device__ Range range(const int*, const Token*, const AttentionLayer&, Budget) const { return whole; }
  __device__ Range part(Range whole, int, const Token*, const AttentionLayer&) const { return whole; }
};
#endif

// Which token of the item a row of a band belongs to, and which of the block's heads it is.
struct QueryRow {
  int token, head;
  bool exists;

  __device__ QueryRow(const DecodeItem& item, int band, int row, int num_heads)
      : token(band * BAND_TOKENS + (BAND_TOKENS > 1 ? row / GROUP : 0)), head(BAND_TOKENS > 1 ? row % GROUP : row),
        exists(row < BAND_TOKENS * num_heads && token < item.num_tokens()) {}
};
