// The steps of a row pass, which does all that lies between two matmuls. It also quantises weights as they load.
// writer.py appends the kernel itself, which calls the steps of one pass in order.
//
// The grid is (rows, spans). A block takes `span` columns of one row, which are the whole row if a step reduces over
// it. They stay in registers as floats from step to step: a thread holds TURNS vectors, a block's threads apart.
#define ACTIVATION IDENTITY
#include "common/activation.cuh"
#include "common/fp8.cuh"

constexpr float LEAST_MATCH = 1e-6f;

// A thread's share of a row.
struct Row {
  float at[TURNS][VECTOR];
};

// Makes a row from a function of the turn and of the index within the vector.
template <class Make>
__device__ inline Row row_of(Make make) {
  Row row;
#pragma unroll
  for (int i = 0; i < TURNS * VECTOR; i++) row.at[i / VECTOR][i % VECTOR] = make(i / VECTOR, i % VECTOR);
  return row;
}

__device__ inline Row filled(float number) {
  return row_of([&](int, int) { return number; });
}

__device__ inline Row operator+(const Row& a, const Row& b) {
  return row_of([&](int turn, int i) { return a.at[turn][i] + b.at[turn][i]; });
}

__device__ inline Row operator*(const Row& a, const Row& b) {
  return row_of([&](int turn, int i) { return a.at[turn][i] * b.at[turn][i]; });
}

template <int KIND>
__device__ inline Row activated(const Row& x) {
  return row_of([&](int turn, int i) { return activate<KIND>(x.at[turn][i]); });
}

__device__ inline Row soft_cap(const Row& x, float cap) {
  return row_of([&](int turn, int i) { return cap * tanhf(x.at[turn][i] * (1 / cap)); });
}

// A reduction takes the sum, or the largest magnitude.
enum Reduction { SUM, LARGEST_MAGNITUDE };

template <Reduction KIND>
__device__ inline float join(float a, float b) { return KIND == SUM ? a + b : fmaxf(a, fabsf(b)); }

template <Reduction KIND, int LANES>
__device__ inline float over_lanes(float x) {
#pragma unroll
  for (int step = LANES / 2; step; step /= 2) x = join<KIND>(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

// A block's columns of its row. Steps with a GROUP reduce over runs of so many columns, which lie within one warp, or
// over the whole span if it is 0.
struct Span {
  int width, span;
  int num_reductions = 0;

  __device__ int column(int turn) const { return blockIdx.y * span + (turn * blockDim.x + threadIdx.x) * VECTOR; }
  __device__ bool owns(int turn) const { return column(turn) < min(int(blockIdx.y + 1) * span, width); }

  // A turn past the span fetches the row's first vector, which is neither reduced nor stored. A branch around the fetch
  // would have every row unpacked at once, and long ones would spill.
  __device__ int fetched(int turn) const { return owns(turn) ? column(turn) : 0; }

  // Makes a row from a function that fetches the vector at a column.
  template <class Fetch>
  __device__ Row fetch(Fetch vector_at) const {
    Row row;
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) unpack(vector_at(fetched(turn)), row.at[turn]);
    return row;
  }

  __device__ Row columns(const Element* x, int x_width, int first) const {
    return fetch([&](int at) { return load_once(x + u64(blockIdx.x) * x_width + first + at); });
  }

  // A narrower row in the columns from `first` on, with zeros around it.
  __device__ Row placed(const Element* x, int x_width, int first) const {
    const Element* own = x + u64(blockIdx.x) * x_width;
    return fetch([&](int at) { return unsigned(at - first) < x_width ? load_once(own + at - first) : uint4{}; });
  }

  __device__ Row read(const Element* x) const { return columns(x, width, 0); }

  __device__ Row vector(const Element* weight) const {
    return fetch([&](int at) { return load(weight + at); });
  }

  __device__ void prefetch(const Element* weight) const {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++)
      if (owns(turn)) asm volatile("prefetch.global.L1 [%0];" ::"l"(weight + column(turn)));
  }

  // The same `period` numbers, over and over.
  __device__ Row repeated(const Element* numbers, int period) const {
    return fetch([&](int at) { return load(numbers + at % period); });
  }

  // Each of the `count` columns of `x`, over an equal run of the row.
  __device__ Row spread(const Element* x, int count) const {
    const Element* own = x + u64(blockIdx.x) * count;
    return row_of([&](int turn, int) { return float(own[count > 1 ? fetched(turn) * count / width : 0]); });
  }

  __device__ void write(Element* output, const Row& x) const {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++)
      if (owns(turn)) store(output + u64(blockIdx.x) * width + column(turn), pack(x.at[turn]));
  }

  // Gives every column the result of its group.
  template <Reduction KIND, int GROUP>
  __device__ Row reduce(const Row& x) {
    float of_turn[TURNS] = {}, own = 0;
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
#pragma unroll
      for (int i = 0; i < VECTOR; i++) of_turn[turn] = join<KIND>(of_turn[turn], x.at[turn][i]);
      of_turn[turn] = over_lanes<KIND, GROUP / VECTOR>(owns(turn) ? of_turn[turn] : 0);
      own = join<KIND>(own, of_turn[turn]);
    }
    if (GROUP) return row_of([&](int turn, int) { return of_turn[turn]; });

    __shared__ float buffers[2][32];  // Reductions take them in turn, so that one barrier each is enough.
    float* of_warp = buffers[num_reductions++ % 2];
    const int lane = threadIdx.x % 32;
    own = over_lanes<KIND, 32>(own);
    if (lane == 0) of_warp[threadIdx.x / 32] = own;
    __syncthreads();
    return filled(over_lanes<KIND, 32>(lane < blockDim.x / 32 ? of_warp[lane] : 0));
  }

  __device__ Row centre(const Row& x) { return x + reduce<SUM, 0>(x) * filled(-1.f / span); }

  template <int GROUP>
  __device__ Row inverse_rms(const Row& x, float eps) {
    const float share = 1.f / (GROUP ? GROUP : span);
    const Row squares = reduce<SUM, GROUP>(x * x);
    return row_of([&](int turn, int) { return rsqrtf(squares.at[turn][0] * share + eps); });
  }

  __device__ Row match(const Row& queries, const Row& keys) {
    const float product = reduce<SUM, 0>(queries * keys).at[0][0] * rsqrtf(span);
    const float root = product == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(product), LEAST_MATCH)), product);
    return filled(activate<SIGMOID>(root));
  }

  // Stores a linear layer's few outputs, and returns the last in every column. The bias and the addend may be null.
  template <int OUTPUTS, int KIND>
  __device__ Row project(Element* output, const Row& x, const Element* weight, const Element* bias, const Element* addend) {
    float value;
#pragma unroll
    for (int i = 0; i < OUTPUTS; i++) {
      const u64 at = u64(blockIdx.x) * OUTPUTS + i;
      const float terms = (bias ? float(bias[i]) : 0.f) + (addend ? float(addend[at]) : 0.f);
      value = activate<KIND>(reduce<SUM, 0>(x * vector(weight + i * width)).at[0][0] + terms);
      if (threadIdx.x == 0) output[at] = Element(value);
    }
    return filled(value);
  }

  // Gives an FP8 product the scale of its token, and those of its weight's rows.
  __device__ Row rescale(Row product, const float* token_scales, const float* weight_scales) const {
    const float of_token = token_scales[blockIdx.x] * UNSHRINK;
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) scale_product(product.at[turn], of_token, weight_scales + fetched(turn));
    return product;
  }

  // Stores the row in e4m3, with scales, [groups, rows], that put each group's largest value at the end of the range.
  template <int GROUP>
  __device__ void quantize(unsigned char* bytes, float* scales, const Row& x) {
    const Row largest = reduce<LARGEST_MAGNITUDE, GROUP>(x);
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      if (!owns(turn)) continue;
      const int at = column(turn);
      const float scale = e4m3_scale(largest.at[turn][0]), inverse = 1 / scale;
      const int group = GROUP ? at / GROUP : 0;
      if (at == group * GROUP) scales[group * gridDim.x + blockIdx.x] = scale;
      *reinterpret_cast<uint2*>(bytes + u64(blockIdx.x) * width + at) = {to_e4m3(x.at[turn], inverse), to_e4m3(x.at[turn] + 4, inverse)};
    }
  }
};
