// Lays frames out for a convolution that is computed as a matmul: a row of the output is [channels, 3 taps], with
// zeros for the frames past either end. There is a block for each row, which stands for two frames.
#include "common/common.cuh"

// `spectrogram` is [frames, channels]. The middle tap is the row's first frame or, with `phase` 1, its second.
extern "C" __global__ void read_frames(Element* output, int channels, const float* spectrogram, int phase) {
  for (int i = threadIdx.x; i < 3 * channels; i += blockDim.x) {
    const u32 frame = 2 * blockIdx.x + phase + i % 3 - 1;
    output[u64(blockIdx.x) * 3 * channels + i] = frame < 2 * gridDim.x ? spectrogram[frame * channels + i / 3] : 0.f;
  }
}
EXPORT(read_frames, 256, 0)

// `first` and `second` are [rows, channels]. The middle tap is the row's first frame.
extern "C" __global__ void join_taps(Element* output, int channels, const Element* first, const Element* second) {
  for (int i = threadIdx.x; i < 3 * channels; i += blockDim.x) {
    const int tap = i % 3, row = int(blockIdx.x) - (tap == 0);
    output[u64(blockIdx.x) * 3 * channels + i] = row < 0 ? Element(0.f) : (tap == 1 ? first : second)[row * channels + i / 3];
  }
}
EXPORT(join_taps, 256, 0)
