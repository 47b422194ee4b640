// What the kernels of the gated delta rule and of Mamba2 share. cpu/recurrent.py has the arithmetic and a state's order.
//
// A row of `x` holds all of the rank's queries, then its keys, its values and its gates, and in Mamba2 its steps.
// The compiler defines IS_DELTA, GROUPS, GROUP_HEADS, KEY_SIZE, VALUE_SIZE, CONV_SIZE and the gates' ACTIVATION.
#pragma once
#include "common/activation.cuh"
#include "recurrent/state.cuh"

constexpr int HEADS = GROUPS * GROUP_HEADS, OUTPUT_WIDTH = HEADS * VALUE_SIZE;
constexpr int GATES_AT = 2 * GROUPS * KEY_SIZE + OUTPUT_WIDTH, INPUT_WIDTH = GATES_AT + OUTPUT_WIDTH + (IS_DELTA ? 0 : HEADS);
constexpr int CHANNELS = 2 * KEY_SIZE + GROUP_HEADS * VALUE_SIZE;  // Those of one group's convolution.
constexpr int MATRIX = VALUE_SIZE * KEY_SIZE, TAIL = CONV_SIZE - 1;

// The first `runs` entries are cut into chunks, and the decode kernel steps through the others.
struct RecurrentCounts {
  int entries, runs, chunks;
};

// The `start` of an entry that follows guesses may be only a bound. Such an entry is never a run.
struct RecurrentEntry : Entry {
  int first_chunk, num_guesses;
};

// The argument of every kernel. launch.py packs it.
struct Layer {
  Element* output;
  const Element *x, *rates, *conv, *log_rate, *step_bias, *norm_scale, *conv_bias, *skip;
  const RecurrentCounts* counts;
  const RecurrentEntry* entries;
  StateCache states;  // A head of these is one of the layer's groups.
  float eps;

  __device__ const Element* input(int row) const { return x + u64(row) * INPUT_WIDTH; }
};

__device__ inline float2 unpack(u32 pair) { return to_floats(*reinterpret_cast<const Pair*>(&pair)); }

__device__ inline float4 unpack(const uint2& four) {
  const float2 low = unpack(four.x), high = unpack(four.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ inline uint2 pack(const float4& v) { return {pack(v.x, v.y), pack(v.z, v.w)}; }
__device__ inline uint2 load_four(const Element* from) { return __ldcg(reinterpret_cast<const uint2*>(from)); }

__device__ inline float4 operator*(const float4& v, float by) { return {v.x * by, v.y * by, v.z * by, v.w * by}; }
__device__ inline float4 operator*(const float4& a, const float4& b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ inline float4 operator+(const float4& a, const float4& b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

__device__ inline float4 activate(const float4& v) { return {activate(v.x), activate(v.y), activate(v.z), activate(v.w)}; }

__device__ inline float dot(const float4& a, const float4& b, float sum = 0) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// Over each run of LANES lanes.
template <int LANES>
__device__ inline float sum_over(float x, u32 lanes = ALL_LANES) {
#pragma unroll
  for (int step = LANES / 2; step; step /= 2) x += __shfl_xor_sync(lanes, x, step);
  return x;
}

// The causal convolution of four channels of a group, with its SiLU.
struct Convolution {
  int channel, column;
  uint2 packed_taps[CONV_SIZE], packed_bias;
  float4 tail[TAIL];  // The last inputs, oldest first.

  Convolution() = default;

  __device__ Convolution(const Layer& layer, int group, int channel) : channel(channel) {
    const int part = min(channel / KEY_SIZE, 2), size = part < 2 ? KEY_SIZE : GROUP_HEADS * VALUE_SIZE;
    column = part * (GROUPS - 1) * KEY_SIZE + group * size + channel;
#pragma unroll
    for (int i = 0; i < CONV_SIZE; i++) packed_taps[i] = load_four(layer.conv + column * CONV_SIZE + 4 * i);
    packed_bias = !IS_DELTA && layer.conv_bias ? load_four(layer.conv_bias + column) : uint2{};
  }

  __device__ float4* stored_tail(const State& state, int token) const {
    return state.at<float4>(GROUP_HEADS * MATRIX + token * CHANNELS + channel);
  }

  __device__ void read_tail(const State& state, const Entry& entry) {
#pragma unroll
    for (int i = 0; i < TAIL; i++) tail[i] = entry.start ? __ldcg(stored_tail(state, i)) : float4{};
  }

  __device__ float tap(int own_channel, int token) const {
    const int index = own_channel * CONV_SIZE + token;
    const float4 four = unpack(packed_taps[index / 4]);
    return index % 4 == 0 ? four.x : index % 4 == 1 ? four.y : index % 4 == 2 ? four.z : four.w;
  }

  __device__ float4 advance(const float4& input) {
    float4 sum = unpack(packed_bias);
#pragma unroll
    for (int i = 0; i < CONV_SIZE; i++) {
      const float4 term = i < TAIL ? tail[i] : input;
      sum = sum + term * float4{tap(0, i), tap(1, i), tap(2, i), tap(3, i)};
      if (i) tail[i - 1] = term;
    }
    return {times_sigmoid(sum.x, sum.x), times_sigmoid(sum.y, sum.y), times_sigmoid(sum.z, sum.z), times_sigmoid(sum.w, sum.w)};
  }

  // Does the same for a query or a key that neighbouring lanes share. The delta rule fixes their lengths.
  __device__ float4 advance_key(const float4& input) {
    const float4 result = advance(input);
    if (!IS_DELTA) return result;
    const float squares = sum_over<KEY_SIZE / 4>(dot(result, result)) + 1e-6f;
    return result * rsqrtf(channel < KEY_SIZE ? squares * KEY_SIZE : squares);
  }
};

// A token multiplies a head's matrix by 2 ^ `log_decay`, and its update by `rate`.
struct Rates {
  float log_decay, rate;
};

// Finds one head's rates. Fetching is a step of its own, so that it can run ahead.
struct RateReader {
  int head;
  float log_decay_per_step, step_bias;

  RateReader() = default;

  __device__ RateReader(const Layer& layer, int head)
      : head(head), log_decay_per_step(-1.44269504f * expf(layer.log_rate[head])), step_bias(layer.step_bias[head]) {}

  // Returns the beta and the step as the matmul gave them.
  __device__ Pair fetch(const Layer& layer, int row) const {
    const Element* beta = IS_DELTA ? layer.rates + row * 2 * HEADS + head : layer.input(row) + INPUT_WIDTH - HEADS + head;
    return {__ldcg(beta), __ldcg(IS_DELTA ? beta + HEADS : beta)};
  }

  __device__ Rates convert(float2 fetched) const {
    const float beta = fetched.x, biased = fetched.y + step_bias;
    const float step = fmaxf(biased, 0) + log1pf(__expf(-fabsf(biased)));
    return {log_decay_per_step * step, IS_DELTA ? times_sigmoid(1, beta) : step};
  }
};
