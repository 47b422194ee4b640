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

// Rotates queries and keys, and copies values. A pair's two dimensions are seldom in one vector, so the row's queries
// and keys pass through shared memory. Each dimension has its partner, its cosine and its signed sine there too.
extern "C" __global__ void rotate_by_place(Element* output, const Element* qkv, const Turn* turns,
                                           const Picture* picture, const Place* places) {
  constexpr int WIDTH = NUM_HEADS * HEAD_SIZE;
  __shared__ __align__(16) Element turning[2 * WIDTH];
  __shared__ float cosines[HEAD_SIZE], sines[HEAD_SIZE];
  __shared__ int partners[HEAD_SIZE];
  if (blockIdx.x >= picture->num_patches) return;
  const u64 row = u64(blockIdx.x) * 3 * WIDTH;
  for (int i = threadIdx.x * VECTOR; i < 3 * WIDTH; i += blockDim.x * VECTOR)
    store(i < 2 * WIDTH ? turning + i : output + row + i, load(qkv + row + i));
  if (threadIdx.x < HEAD_SIZE / 2) {
    const Turn turn = turns[threadIdx.x];
    float sine, cosine;
    sincosf(places[blockIdx.x].along[turn.axis] * turn.frequency, &sine, &cosine);
    cosines[turn.first] = cosines[turn.second] = cosine;
    sines[turn.first] = -sine, sines[turn.second] = sine;
    partners[turn.first] = turn.second, partners[turn.second] = turn.first;
  }
  __syncthreads();
  for (int i = threadIdx.x * VECTOR; i < 2 * WIDTH; i += blockDim.x * VECTOR) {
    const int dim = i % HEAD_SIZE;
    float x[VECTOR];
    unpack(load(turning + i), x);
#pragma unroll
    for (int j = 0; j < VECTOR; j++)
      x[j] = x[j] * cosines[dim + j] + float(turning[i - dim + partners[dim + j]]) * sines[dim + j];
    store(output + row + i, pack(x));
  }
}
EXPORT(rotate_by_place, 160, 0)
