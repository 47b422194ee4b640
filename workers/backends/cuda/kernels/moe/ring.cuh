// The tasks of gemm_wgmma.cu, and the ring of stages in shared memory through which their operands pass.
//
// A task is a tile of one expert's choices against four boxes of 64 rows of its weights. They are two pairs of a gate's
// rows and the same of its up, or simply four in a row. A stage has COLUMNS columns of the boxes and of the choices'
// inputs, and the records of the 16 bands of 16 rows. With FP8 weights the inputs are FP8 too.
#pragma once
#include "common/tiles.cuh"
#include "common/wgmma_gemm.cuh"
#include "moe/matmul.cuh"

constexpr bool IS_4_BIT = Weights::BITS == 4;
constexpr int UNIT = 32, UNITS = IS_4_BIT ? 4 : 5, TILE = UNIT * UNITS;  // In choices. Registers allow no more.
constexpr int BOX_ROWS = 64, BOXES = 4, TASK_OUTPUTS = BOXES * BOX_ROWS / HALVES, COMPUTING_WARPS = 8;
constexpr int COLUMNS = WEIGHT_FORMAT == DENSE ? 64 : 128, STAGES = 4;
constexpr int WEIGHT_ROW_BYTES = COLUMNS * Weights::BITS / 8, BOX_BYTES = BOX_ROWS * WEIGHT_ROW_BYTES;
constexpr int INPUT_BYTES = IS_FP8 ? 1 : 2, INPUT_PANELS = COLUMNS * INPUT_BYTES / PANEL_ROW_BYTES;
constexpr int BAND_RECORD_BYTES = (WEIGHT_GROUP < COLUMNS ? COLUMNS / WEIGHT_GROUP : 1) * Weights::RECORD_BYTES;

// The rows of a stage are counted through its boxes.
struct alignas(16) Task {
  int expert, first_choice, count, first_output;  // `first_choice` is an index into all lists.

  __device__ int column(int row) const { return first_output + (IS_GATED ? row / 128 * 64 + row % 64 : row); }
  __device__ WeightRow weight_row(const Matmul& matmul, int row) const {
    return matmul.row(expert, row / 64 % HALVES, column(row));
  }
};

// Rows of 128 bytes are swizzled as the panels of wgmma.cuh. In rows of 64, chunks of 16 bytes are swizzled by row / 2.
struct Shared {
  struct {
    char weights[BOXES][BOX_BYTES], inputs[INPUT_PANELS][TILE][PANEL_ROW_BYTES];
  } operands[STAGES];
  uint4 results[COMPUTING_WARPS][UNIT * 4];
  struct {
    Task task;  // Only in a task's first stage. One with no choices ends the work.
    unsigned char records[16][BAND_RECORD_BYTES ? BAND_RECORD_BYTES : 1];
    u64 filled, emptied;
  } notes[STAGES];
};

extern __shared__ __align__(1024) char shared_bytes[];
__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }
__device__ inline u32 address_of(const void* in_shared) { return __cvta_generic_to_shared(in_shared); }

// The place of the block's nth turn, counted over all of its tasks.
struct Stage {
  u32 n;

  __device__ u32 weights(int row) const {
    return address_of(shared().operands[n % STAGES].weights) + row * WEIGHT_ROW_BYTES;
  }
  __device__ u32 inputs(int panel) const { return address_of(shared().operands[n % STAGES].inputs[panel]); }
  __device__ unsigned char* records(int row) const { return shared().notes[n % STAGES].records[row / 16]; }
  __device__ Task& task() const { return shared().notes[n % STAGES].task; }
  __device__ Barrier filled() const { return {address_of(&shared().notes[n % STAGES].filled)}; }
  __device__ Barrier emptied() const { return {address_of(&shared().notes[n % STAGES].emptied)}; }

  __device__ void await_filled() const { filled().await(n / STAGES); }
  __device__ void await_emptied() const { emptied().await(n / STAGES - 1); }
  __device__ void release() const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) emptied().arrive();
  }
};
