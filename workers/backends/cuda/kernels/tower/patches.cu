// What a tower does to each patch by its place in the picture. There is one block for each row of the bucket.
// models/vision/patches.py makes the tables.
#include "common/common.cuh"

struct Picture {
  int num_patches, num_tokens, width, num_tiles, num_window_tiles;
};

struct Place {
  int along[2];  // The patch's row and column.
};

// Where in its patch a number of a row comes from, and how it is scaled.
struct PixelSource {
  int row, column, channel;
  float gain, shift;
};

struct Turn {
  int first, second, axis;
  float frequency;
};

// `pixels` is [height, width, 3]. Rows of padding become zeros, here and in the look-up.
extern "C" __global__ void read_patches(Element* output, int width, const unsigned char* pixels,
                                        const PixelSource* sources, int size, const Picture* picture,
                                        const Place* places) {
  const bool is_patch = blockIdx.x < picture->num_patches;
  const int top = places[blockIdx.x].along[0] * size, left = places[blockIdx.x].along[1] * size;
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    const PixelSource source = sources[i];
    const u64 at = (u64(top + source.row) * picture->width + left + source.column) * 3 + source.channel;
    output[u64(blockIdx.x) * width + i] = Element(is_patch ? pixels[at] * source.gain + source.shift : 0.f);
  }
}
EXPORT(read_patches, 256, 0)

extern "C" __global__ void look_up_places(Element* output, int width, const Element* table, const Picture* picture,
                                          const int* taps, const float* shares) {
  for (int i = threadIdx.x * VECTOR; i < width; i += blockDim.x * VECTOR) {
    float sum[VECTOR] = {}, row[VECTOR];
    for (int tap = blockIdx.x * NUM_TAPS; blockIdx.x < picture->num_patches && tap < (blockIdx.x + 1) * NUM_TAPS; tap++) {
      unpack(load(table + u64(taps[tap]) * width + i), row);
#pragma unroll
      for (int j = 0; j < VECTOR; j++) sum[j] += shares[tap] * row[j];
    }
    store(output + u64(blockIdx.x) * width + i, pack(sum));
  }
}
EXPORT(look_up_places, 128, 0)

// Rotates queries and keys, and copies values. Two neighbouring pairs of a head lie in two words. A thread turns the
// same two words of every HEADS_AT_ONCE-th head, so it needs only two angles. It reads all before it writes any.
constexpr int HEADS_AT_ONCE = 8, THREADS_PER_HEAD = HEAD_SIZE / 4, ROTATING_THREADS = HEADS_AT_ONCE * THREADS_PER_HEAD;

extern "C" __global__ void rotate_by_place(Element* output, const Element* qkv, const Turn* turns,
                                           const Picture* picture, const Place* places) {
  constexpr int WIDTH = NUM_HEADS * HEAD_SIZE, ROUNDS = (2 * NUM_HEADS + HEADS_AT_ONCE - 1) / HEADS_AT_ONCE;
  if (leaves_early(blockIdx.x < picture->num_patches)) return;
  const Turn* own = turns + threadIdx.x % THREADS_PER_HEAD * 2;
  const int first = own->first, second = own->second, first_head = threadIdx.x / THREADS_PER_HEAD;
  const int along = places[blockIdx.x].along[own->axis];
  float2 sine, cosine;
  sincosf(along * own[0].frequency, &sine.x, &cosine.x), sincosf(along * own[1].frequency, &sine.y, &cosine.y);
  output += u64(blockIdx.x) * 3 * WIDTH, qkv += u64(blockIdx.x) * 3 * WIDTH;
  await_previous_kernel();

  Pair firsts[ROUNDS], seconds[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; i++) {
    const Element* head = qkv + min(first_head + i * HEADS_AT_ONCE, 2 * NUM_HEADS - 1) * HEAD_SIZE;
    firsts[i] = *reinterpret_cast<const Pair*>(head + first), seconds[i] = *reinterpret_cast<const Pair*>(head + second);
  }
  for (int i = 2 * WIDTH + threadIdx.x * VECTOR; i < 3 * WIDTH; i += ROTATING_THREADS * VECTOR)
    store(output + i, load(qkv + i));
#pragma unroll
  for (int i = 0; i < ROUNDS; i++) {
    if (first_head + i * HEADS_AT_ONCE >= 2 * NUM_HEADS) break;
    Element* head = output + (first_head + i * HEADS_AT_ONCE) * HEAD_SIZE;
    const float2 a = to_floats(firsts[i]), b = to_floats(seconds[i]);
    *reinterpret_cast<Pair*>(head + first) = to_pair(a.x * cosine.x - b.x * sine.x, a.y * cosine.y - b.y * sine.y);
    *reinterpret_cast<Pair*>(head + second) = to_pair(b.x * cosine.x + a.x * sine.x, b.y * cosine.y + a.y * sine.y);
  }
}
EXPORT(rotate_by_place, ROTATING_THREADS, 0)
