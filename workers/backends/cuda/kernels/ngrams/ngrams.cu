// The two operations of an n-gram table that look back at earlier tokens: its look-up, and its dilated convolution.
//
// Each keeps what the last few tokens gave it as a state. Block x of the grid has two jobs: the token in row x, if all
// that it looks back at is in the step, and the first few tokens of entry x, which read the state. Only that block
// touches the state, so it can then replace it.
//
// With speculation a state ends at its entry's last certain token. Rows for the guesses follow it, and then a row with
// the position of the first. So the next entry finds its earlier tokens as many rows on as guesses were accepted.
//
// The compiler defines NGRAM_SIZE, CONV_SIZE and MAX_GUESSES.
#define ACTIVATION SILU
#include <cuda_fp8.h>

#include "common/accepted.cuh"
#include "common/activation.cuh"
#include "common/common.cuh"

constexpr int THREADS = 256, EARLIER_IDS = NGRAM_SIZE - 1, EARLIER_ROWS = (CONV_SIZE - 1) * NGRAM_SIZE;

// Where the states of one cache lie. Each is cut into pieces of `piece_size` numbers, which have a block each.
struct States {
  char* cache;
  const int* block_table;
  int block_stride, table_width, piece_size;

  __device__ float* at(int slot, int index) const {
    const u64 block = block_table[u64(slot) * table_width + index / piece_size];
    return reinterpret_cast<float*>(cache + block * block_stride) + index % piece_size;
  }
};

// Whether the token in this block's row has so many of its own request's tokens ahead of it in the step.
__device__ inline bool follows_own(int count, const Counts* counts, const Token* tokens) {
  const int row = blockIdx.x;
  return row >= count && row < counts->tokens && tokens[row - count].slot == tokens[row].slot;
}

struct NgramHead {
  u64 first_row, num_rows;
};

// A rank has `width` columns of each head's rows, from `first_column` on. A table with `scales` is in FP8.
struct Table {
  const char* data;
  const float* scales;
  const u64* multipliers;
  const NgramHead* heads;
  int num_heads, head_size, first_column, width, boundary;

  __device__ uint4 vector(u64 row, int column) const {
    if (!scales) return load(data + (row * width + column) * sizeof(Element));
    const uint2 bytes = *reinterpret_cast<const uint2*>(data + row * width + column);
    float values[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; i++) values[i] = float(reinterpret_cast<const __nv_fp8_e4m3*>(&bytes)[i]) * scales[row];
    return pack(values);
  }

  // `ids` run backwards from the token's own. The first heads hash two of them, as many again three, and so on.
  __device__ void embed(Element* output, const int (&ids)[NGRAM_SIZE]) const {
    for (int at = threadIdx.x * VECTOR; at < num_heads * head_size; at += THREADS * VECTOR) {
      const int head = at / head_size, column = at % head_size - first_column;
      u64 hash = ids[0] * multipliers[0];
      bool is_past_boundary = false;
#pragma unroll
      for (int back = 1; back < NGRAM_SIZE; back++) {
        is_past_boundary |= ids[back] == boundary;
        if (head * EARLIER_IDS >= (back - 1) * num_heads) hash ^= (is_past_boundary ? boundary : ids[back]) * multipliers[back];
      }
      const u64 row = heads[head].first_row + hash % heads[head].num_rows;
      store(output + at, column >= 0 && column < width ? vector(row, column) : uint4{});
    }
  }
};

// The state is the last ids, oldest first. Rows of padding become zeros.
extern "C" __global__ void __launch_bounds__(THREADS)
embed_ngrams(Element* output, const char* data, const float* scales, const u64* multipliers, const NgramHead* heads,
             int num_heads, int head_size, int first_column, int width, int boundary, const int* last_sampled,
             const Counts* counts, const Token* tokens, const Entry* entries, const int* num_guesses, char* cache,
             int block_stride, const int* block_table, int table_width, int piece_size) {
  const Table table = {data, scales, multipliers, heads, num_heads, head_size, first_column, width, boundary};
  const States states = {cache, block_table, block_stride, table_width, piece_size};
  const u64 row_size = num_heads * head_size;
  auto id_of = [&](int row) { return tokens[row].id == IN_FLIGHT ? last_sampled[tokens[row].slot] : tokens[row].id; };
  int ids[NGRAM_SIZE];
  if (follows_own(EARLIER_IDS, counts, tokens)) {
#pragma unroll
    for (int back = 0; back < NGRAM_SIZE; back++) ids[back] = id_of(blockIdx.x - back);
    table.embed(output + blockIdx.x * row_size, ids);
  }
  if (blockIdx.x >= counts->tokens)
    for (int at = threadIdx.x * VECTOR; at < row_size; at += THREADS * VECTOR) store(output + blockIdx.x * row_size + at, uint4{});
  if (blockIdx.x >= counts->entries) return;

  const Entry entry = entries[blockIdx.x];
  auto held_until = [&] { return states.at(entry.slot, EARLIER_IDS + MAX_GUESSES); };
  const int accepted = MAX_GUESSES ? num_accepted(*held_until(), entry.start) : 0;
  const int guesses = MAX_GUESSES ? num_guesses[blockIdx.x] : 0, certain = entry.length - guesses;
  auto id_at = [&](int offset) {
    if (offset >= 0) return id_of(entry.first_row + offset);
    return entry.start ? int(*states.at(entry.slot, EARLIER_IDS + accepted + offset)) : boundary;
  };
  for (int offset = 0; offset < min(entry.length, EARLIER_IDS); offset++) {
#pragma unroll
    for (int back = 0; back < NGRAM_SIZE; back++) ids[back] = id_at(offset - back);
    table.embed(output + (entry.first_row + offset) * row_size, ids);
  }
  const bool keeps = threadIdx.x < EARLIER_IDS + guesses;
  const int kept = keeps ? id_at(certain - EARLIER_IDS + int(threadIdx.x)) : 0;
  __syncthreads();
  if (keeps) *states.at(entry.slot, threadIdx.x) = kept;
  if (MAX_GUESSES && threadIdx.x == 0) *held_until() = entry.start + certain;
}
EXPORT(embed_ngrams, THREADS, 0)

// The grid is (rows, bands of columns), and a thread has one column. The state is [earlier rows, width], oldest first.
extern "C" __global__ void __launch_bounds__(THREADS)
dilated_conv(Element* output, const Element* x, const Element* taps, int width, const Counts* counts, const Token* tokens,
             const Entry* entries, const int* num_guesses, char* cache, int block_stride, const int* block_table,
             int table_width, int piece_size) {
  const States states = {cache, block_table, block_stride, table_width, piece_size};
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= width) return;
  auto place = [&](int row) { return u64(row) * width + column; };
  float own_taps[CONV_SIZE];
#pragma unroll
  for (int tap = 0; tap < CONV_SIZE; tap++) own_taps[tap] = taps[column * CONV_SIZE + tap];

  if (follows_own(EARLIER_ROWS, counts, tokens)) {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < CONV_SIZE; tap++) sum += own_taps[tap] * float(x[place(blockIdx.x - EARLIER_ROWS + tap * NGRAM_SIZE)]);
    output[place(blockIdx.x)] = activate(sum);
  }
  if (blockIdx.x >= counts->tokens) output[place(blockIdx.x)] = 0.f;
  if (blockIdx.x >= counts->entries) return;

  const Entry entry = entries[blockIdx.x];
  auto stored = [&](int row) -> float& { return *states.at(entry.slot, row * width + column); };
  const int accepted = MAX_GUESSES ? num_accepted(stored(EARLIER_ROWS + MAX_GUESSES), entry.start) : 0;
  const int guesses = MAX_GUESSES ? num_guesses[blockIdx.x] : 0, certain = entry.length - guesses;
  float rows[2 * EARLIER_ROWS];  // The state, and then the entry's first rows.
#pragma unroll
  for (int i = 0; i < EARLIER_ROWS; i++) {
    rows[i] = entry.start ? stored(accepted + i) : 0;
    rows[EARLIER_ROWS + i] = i < entry.length ? float(x[place(entry.first_row + i)]) : 0;
  }
#pragma unroll
  for (int i = 0; i < EARLIER_ROWS; i++) {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < CONV_SIZE; tap++) sum += own_taps[tap] * rows[i + tap * NGRAM_SIZE];
    if (i < entry.length) output[place(entry.first_row + i)] = activate(sum);
    // Each i stores one row of the new state: an old one that stays, or else one of the entry's last certain ones.
    if (i >= certain) stored(i - certain) = rows[i];
    else stored(EARLIER_ROWS - 1 - i) = x[place(entry.first_row + certain - 1 - i)];
  }
  for (int i = 0; i < guesses; i++) stored(EARLIER_ROWS + i) = x[place(entry.first_row + certain + i)];
  if (MAX_GUESSES) stored(EARLIER_ROWS + MAX_GUESSES) = entry.start + certain;
}
EXPORT(dilated_conv, THREADS, 0)
