// Fills in a GroupChunk, as chunk.cuh describes it. A block takes one group of one chunk.
//
// First it finds the heads' rates, and convolves the queries and keys. Then it multiplies both by the keys, once for
// all heads. What remains is a list of jobs, which the warps take as they come free: the values' convolution, each
// head's scores, and in the delta rule each head's corrections.
#include "recurrent/chunk.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int SEGMENT = 16, SEGMENTS = CHUNK / SEGMENT;  // A thread convolves four channels of this many tokens.
enum Factor { QUERIES, KEYS };

struct Shared {
  QueriesAndKeys queries_and_keys;
  float times_keys[1 + IS_DELTA][CHUNK][CHUNK + 4];
  float log_decays[GROUP_HEADS][CHUNK], rates[GROUP_HEADS][CHUNK];  // The decays are summed from the chunk's start.
  int next_job;
};

extern __shared__ Shared shared[];

__device__ inline void read_eight(float (&to)[VECTOR], const float* from) {
  const float4 low = reinterpret_cast<const float4*>(from)[0], high = reinterpret_cast<const float4*>(from)[1];
  to[0] = low.x, to[1] = low.y, to[2] = low.z, to[3] = low.w, to[4] = high.x, to[5] = high.y, to[6] = high.z, to[7] = high.w;
}

struct Chunk {
  const Layer& layer;
  const Entry entry;
  const int group, first_token;  // The token is counted from the start of the run.
  GroupChunk& result;

  __device__ int row(int token) const { return entry.first_row + min(first_token + token, entry.length - 1); }

  // A warp finds one head's rates and decays, two tokens to a lane.
  __device__ void find_rates(int head) const {
    const RateReader reader(layer, group * GROUP_HEADS + head);
    const int lane = threadIdx.x % 32;
    Rates own[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      own[i] = reader.convert(to_floats(reader.fetch(layer, row(2 * lane + i))));
      if (first_token + 2 * lane + i >= entry.length) own[i] = {};
    }
    float sum = own[0].log_decay + own[1].log_decay;
#pragma unroll
    for (int step = 1; step < 32; step *= 2)
      if (const float earlier = __shfl_up_sync(ALL_LANES, sum, step); lane >= step) sum += earlier;
    const float before = __shfl_up_sync(ALL_LANES, sum, 1), whole = __shfl_sync(ALL_LANES, sum, 31);
    const float sums[] = {(lane ? before : 0) + own[0].log_decay, sum};
    Decays& decays = result.heads[head].decays;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int token = 2 * lane + i;
      shared->log_decays[head][token] = sums[i], shared->rates[head][token] = own[i].rate;
      decays.since_start[token] = fast_exp2(sums[i]);
      decays.to_end[token] = fast_exp2(whole - sums[i]) * (IS_DELTA ? 1 : own[i].rate);
    }
  }

  // The thread that reads a part of the state's tail also replaces it, with the last inputs of the run.
  template <bool IS_VALUE>
  __device__ void convolve(int task) const {
    constexpr int WIDTH = IS_VALUE ? GROUP_HEADS * VALUE_SIZE : 2 * KEY_SIZE;
    const int column = 4 * task % WIDTH, first = 4 * task / WIDTH * SEGMENT;
    Convolution convolution(layer, group, IS_VALUE ? 2 * KEY_SIZE + column : column);
    auto input = [&](int token) { return load_four(layer.input(row(token)) + convolution.column); };
    uint2 inputs[SEGMENT];
#pragma unroll
    for (int i = 0; i < SEGMENT; i++) inputs[i] = input(first + i);
    if (first_token + first) {
#pragma unroll
      for (int i = 0; i < TAIL; i++) convolution.tail[i] = unpack(input(first - TAIL + i));
    } else {
      const State state(layer.states, entry.slot, group);
      convolution.read_tail(state, entry);
#pragma unroll
      for (int i = 0; i < TAIL; i++) *convolution.stored_tail(state, i) = unpack(input(entry.length - TAIL + i));
    }
    Panel& panel = IS_VALUE ? result.heads[column / VALUE_SIZE].values[column % VALUE_SIZE / 64] : result.queries_and_keys.panels[column / 64];
#pragma unroll
    for (int i = 0; i < SEGMENT; i++) {
      const uint2 four = pack(IS_VALUE ? convolution.advance(unpack(inputs[i])) : convolution.advance_key(unpack(inputs[i])));
      auto store_in = [&](Panel& to) { *reinterpret_cast<uint2*>(to.at(i, column % 64) + first * 64) = four; };
      store_in(panel);
      if (!IS_VALUE) store_in(shared->queries_and_keys.panels[column / 64]);
    }
  }

  // A warp multiplies 16 of the QUERIES or KEYS by all keys.
  __device__ void multiply_by_keys(int kind, int first_row) const {
    const int lane = threadIdx.x % 32;
    Sums sums = {};
#pragma unroll
    for (int p = 0; p < KEY_PANELS; p++) {
      Panel& own = shared->queries_and_keys.panels[kind * KEY_PANELS + p];
      Operands operands;
#pragma unroll
      for (int k = 0; k < 4; k++) operands[k] = load_matrices(own.shared_address(first_row + lane % 16, 16 * k + lane / 16 * 8));
      add_product<false>(sums, operands, shared->queries_and_keys.keys(p));
    }
#pragma unroll
    for (int i = 0; i < 16; i++) {
      float* to = &shared->times_keys[kind][first_row + lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2];
      *reinterpret_cast<float2*>(to) = {sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
    }
  }

  // From one token to a later one. The bound keeps the other triangle finite.
  __device__ static float decay(float log_decay_from, float log_decay_to) { return fast_exp2(fminf(log_decay_to - log_decay_from, 0)); }

  // A warp finds one head's scores, four rows at a time. Mamba2's skip lies on their diagonal.
  __device__ void find_scores(int head) const {
    const int lane = threadIdx.x % 32, first = lane % 8 * VECTOR;
    const float *log_decays = shared->log_decays[head], skip = IS_DELTA ? 0.f : float(layer.skip[group * GROUP_HEADS + head]);
    float from[VECTOR], rates[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; i++) from[i] = log_decays[first + i], rates[i] = IS_DELTA ? 1 : shared->rates[head][first + i];
#pragma unroll 2
    for (int token = lane / 8; token < CHUNK; token += 4) {
      float scores[VECTOR];
      read_eight(scores, &shared->times_keys[QUERIES][token][first]);
#pragma unroll
      for (int i = 0; i < VECTOR; i++) {
        scores[i] = first + i <= token ? scores[i] * decay(from[i], log_decays[token]) * rates[i] : 0;
        if (!IS_DELTA && first + i == token) scores[i] += skip;
      }
      store(result.heads[head].triangles.scores.at(token, first), pack(scores));
    }
  }

#if IS_DELTA
  // Each token's update undoes what the earlier ones wrote under its key. Without decay, that makes the corrections
  // (I + rates L)^-1 rates, where L is K K^T below its diagonal, and decay only multiplies each of them. A thread finds
  // one row by substitution, in float32. A warp takes the upper or the lower half of one head's.
  __device__ void find_corrections(int head, bool is_lower_half) const {
    constexpr int BANDS = CHUNK / VECTOR;
    const int token = is_lower_half * 32 + threadIdx.x % 32;
    const float *log_decays = shared->log_decays[head], *rates = shared->rates[head];
    const auto& overlaps = shared->times_keys[KEYS];
    Panel& panel = result.heads[head].triangles.corrections;
    // The row is settled from right to left, eight columns at a time. bands[0] is the next, and the others move up to it.
    float bands[BANDS][VECTOR] = {};
#pragma unroll 1
    for (int first = CHUNK - VECTOR; first >= 0; first -= VECTOR) {
      float settled[VECTOR] = {};
      if (is_lower_half || first < 32) {
#pragma unroll
        for (int i = VECTOR - 1; i >= 0; i--) {
          settled[i] = (bands[0][i] + (first + i == token)) * rates[first + i];
          subtract(bands[0], bands[0], settled[i], &overlaps[first + i][first]);
        }
#pragma unroll
        for (int band = 1; band < BANDS; band++) {
          if (band * VECTOR > first) break;
#pragma unroll
          for (int i = 0; i < VECTOR; i++)
            subtract(bands[band - 1], bands[i ? band - 1 : band], settled[i], &overlaps[first + i][first - band * VECTOR]);
        }
#pragma unroll
        for (int i = 0; i < VECTOR; i++) settled[i] *= decay(log_decays[first + i], log_decays[token]);
      }
      store(panel.at(token, first), pack(settled));
    }
  }

  __device__ static void subtract(float (&difference)[VECTOR], const float (&from)[VECTOR], float factor, const float* eight) {
    float terms[VECTOR];
    read_eight(terms, eight);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) difference[i] = fmaf(-factor, terms[i], from[i]);
  }
#endif
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
prepare_chunks(const Layer layer, const RecurrentEntry* entry_of_chunk, GroupChunk* chunks) {
  if (leaves_early(blockIdx.y < layer.counts->chunks)) return;
  const RecurrentEntry entry = entry_of_chunk[blockIdx.y];
  const int group = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Chunk chunk{layer, entry, group, (int(blockIdx.y) - entry.first_chunk) * CHUNK, chunks[blockIdx.y * GROUPS + group]};
  if (threadIdx.x == 0) shared->next_job = WARPS;
  await_previous_kernel();

  if (threadIdx.x < 2 * KEY_SIZE / 4 * SEGMENTS) chunk.convolve<false>(threadIdx.x);
  __syncthreads();
  if (warp < 4 + 4 * IS_DELTA) chunk.multiply_by_keys(warp / 4, warp % 4 * 16);
  for (int head = WARPS - 1 - warp; head < GROUP_HEADS; head += WARPS) chunk.find_rates(head);
  __syncthreads();

  // The longest jobs come first.
  constexpr int FIRST_VALUES = IS_DELTA * 2 * GROUP_HEADS, FIRST_SCORES = FIRST_VALUES + GROUP_HEADS * VALUE_SIZE / 4 * SEGMENTS / 32;
  for (int job = warp; job < FIRST_SCORES + GROUP_HEADS;) {
    if (job >= FIRST_SCORES) chunk.find_scores(job - FIRST_SCORES);
    else if (job >= FIRST_VALUES) chunk.convolve<true>((job - FIRST_VALUES) * 32 + lane);
#if IS_DELTA
    else chunk.find_corrections(job % GROUP_HEADS, job < GROUP_HEADS);
#endif
    job = __shfl_sync(ALL_LANES, lane == 0 ? atomicAdd(&shared->next_job, 1) : 0, 0);
  }
}
EXPORT(prepare_chunks, THREADS, sizeof(Shared))
