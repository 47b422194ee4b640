// The norms and the rotation of one token's heads: its queries and then, unless SHARES_KV, its keys and values.
// The compiler also defines ROTATED, the number of dimensions that turn, IS_INTERLEAVED, NORMS_HEADS, NORMS_VALUES and
// HAS_AXES. With axes a token has three positions, of time, height and width, and each pair turns by one of them.
//
// A thread takes 16 dimensions of a head as two vectors. Where they turn by halves, the second has the first's partners.
#pragma once
#include "common/heads.cuh"

constexpr int ALL_HEADS = NUM_HEADS + (SHARES_KV ? 0 : 2 * NUM_KV_HEADS), PAIRS = ROTATED / 2;
constexpr int THREADS_PER_HEAD = HEAD_SIZE == 96 ? 8 : HEAD_SIZE / 16;  // A power of two, for the norm's shuffles.

struct RotationConstants {
  const float* frequencies;  // [PAIRS], or [3, PAIRS] with zeros for the two axes that a pair does not follow.
  const Element *query_scale, *key_scale;
  float amplitude, eps;
};

// It lies in shared memory. All threads of a block call its methods.
struct alignas(16) Rotation {
  static constexpr int LEAST_THREADS = 128;  // In a block.

  Element scales[2][HEAD_SIZE];
  float sines[HEAD_SIZE / 2], cosines[HEAD_SIZE / 2];

  // It reads no activation, so it can come before the wait for the previous kernel.
  __device__ void prepare(const RotationConstants& constants, int position) {
    prepare(constants, int3{position, position, position});
  }

  // In a small step, the weights have driven all of this out of L2. So every read starts before any is awaited.
  __device__ void prepare(const RotationConstants& constants, int3 at) {
    constexpr int AXES = HAS_AXES ? 3 : 1, TURNS = PAIRS > LEAST_THREADS ? 2 : 1;
    const int which = threadIdx.x / (HEAD_SIZE / VECTOR), dimension = threadIdx.x % (HEAD_SIZE / VECTOR) * VECTOR;
    const bool has_scales = NORMS_HEADS && which < 2 - SHARES_KV;
    const uint4 own_scales = has_scales ? load((which ? constants.key_scale : constants.query_scale) + dimension) : uint4{};
    float rates[TURNS][3] = {};
#pragma unroll
    for (int i = 0; i < TURNS * AXES; i++)
      if (const int pair = i / AXES * blockDim.x + threadIdx.x; pair < PAIRS)
        rates[i / AXES][i % AXES] = constants.frequencies[i % AXES * PAIRS + pair];

#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const int pair = turn * blockDim.x + threadIdx.x;
      if (pair >= PAIRS) break;
      float sine, cosine;
      sincosf(at.x * rates[turn][0] + (HAS_AXES ? at.y * rates[turn][1] + at.z * rates[turn][2] : 0), &sine, &cosine);
      sines[pair] = sine * constants.amplitude, cosines[pair] = cosine * constants.amplitude;
    }
    if (has_scales) store(scales[which] + dimension, own_scales);
    __syncthreads();
  }

  // Calls `write(head, dimension, values)` for each vector of the row. Blocks along y share the heads.
  template <class Write>
  __device__ void apply(const Element* row, float eps, Write write) const {
    const int heads_per_block = blockDim.x / THREADS_PER_HEAD;
    for (int first = blockIdx.y * heads_per_block; first < ALL_HEADS; first += gridDim.y * heads_per_block)
      apply_to(first + threadIdx.x / THREADS_PER_HEAD, row, eps, write);
  }

  // The same for the one head that the thread shares with its neighbours. It may lie past the last, and so not exist.
  template <class Write>
  __device__ void apply_to(int head, const Element* row, float eps, Write write) const {
    const int own = threadIdx.x % THREADS_PER_HEAD;
    const bool turns = own * VECTOR < PAIRS, by_halves = turns && !IS_INTERLEAVED;
    const int low = own * (by_halves ? VECTOR : 2 * VECTOR), high = low + (by_halves ? PAIRS : VECTOR);
    const bool exists = head < ALL_HEADS && low < HEAD_SIZE, is_value = head >= NUM_HEADS + NUM_KV_HEADS;
    float x[2][VECTOR];
    unpack(exists ? load(row + head * HEAD_SIZE + low) : uint4{}, x[0]);
    unpack(exists ? load(row + head * HEAD_SIZE + high) : uint4{}, x[1]);
    const float inverse = NORMS_HEADS ? inverse_rms(x, eps) : 1;
    if (!exists) return;
    if (NORMS_HEADS && (NORMS_VALUES || !is_value)) norm(x[0], inverse, head, low), norm(x[1], inverse, head, high);
    if (turns && !is_value) turn(x, own * VECTOR);
    write(head, low, x[0]), write(head, high, x[1]);
  }

 private:
  __device__ static float inverse_rms(const float (&x)[2][VECTOR], float eps) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) squares += x[0][i] * x[0][i] + x[1][i] * x[1][i];
#pragma unroll
    for (int step = 1; step < THREADS_PER_HEAD; step *= 2) squares += __shfl_xor_sync(ALL_LANES, squares, step);
    return rsqrtf(squares / HEAD_SIZE + eps);
  }

  __device__ void norm(float (&x)[VECTOR], float inverse, int head, int dimension) const {
    float factors[VECTOR];
    unpack(load(scales[head >= NUM_HEADS] + dimension), factors);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) x[i] *= head < NUM_HEADS + NUM_KV_HEADS ? inverse * factors[i] : inverse;
  }

  __device__ void turn(float (&x)[2][VECTOR], int first_pair) const {
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      float& a = IS_INTERLEAVED ? x[i / 4][i % 4 * 2] : x[0][i];
      float& b = IS_INTERLEAVED ? x[i / 4][i % 4 * 2 + 1] : x[1][i];
      const float sine = sines[first_pair + i], cosine = cosines[first_pair + i], turned = a * cosine - b * sine;
      b = b * cosine + a * sine;
      a = turned;
    }
  }
};
