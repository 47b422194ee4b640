// A grouped matmul on Hopper. One block stays on each multiprocessor, and takes task after task. The tasks of one
// expert are neighbours, so they run at the same time and share its weights in L2.
//
// The first warpgroup finds the tasks and fills the ring of ring.cuh, running ahead into the next task. It gathers the
// inputs with cp.async, and has TMA fetch the weights. The other two compute, as products.cuh describes. Their results
// are transposed through shared memory, so that they are stored as whole vectors.
#include "moe/products.cuh"

constexpr int LOADING_THREADS = 128, THREADS = LOADING_THREADS + 32 * COMPUTING_WARPS;

// The `matrices` of the Matmul.
struct Maps {
  Matrix of[3];
};

// A thread's share in copying a task's weights. Each warp has TMA fetch a box, and eight threads copy a band's records.
struct WeightLoader {
  const Matmul& matmul;
  const int box_row, band_row = threadIdx.x / 8 * 16;
  const bool has_box, is_read_once;
  const WeightRow box;
  const unsigned char* const records;

  __device__ WeightLoader(const Matmul& matmul, const Task& task, int warp, bool is_read_once)
      : matmul(matmul), box_row(warp * BOX_ROWS), has_box(task.column(box_row) < matmul.num_outputs),
        is_read_once(is_read_once), box(task.weight_row(matmul, box_row)),
        records(matmul.records_of(task.weight_row(matmul, band_row))) {}

  __device__ void copy_box(const Maps& maps, Stage stage, int column) const {
    if (threadIdx.x % 32) return;
    stage.filled().arrive_expecting(has_box ? BOX_BYTES : 0);
    if (!has_box) return;
    const Matrix& map = maps.of[box.matrix];
    if (is_read_once) map.stream_box(stage.weights(box_row), box.index, Weights::bytes_of(column), stage.filled());
    else map.copy_box(stage.weights(box_row), box.index, Weights::bytes_of(column), stage.filled());
  }

  // Past the last group they are zeros.
  __device__ void copy_records(Stage stage, u32 column) const {
    const unsigned char* from = records + column / WEIGHT_GROUP * Weights::RECORD_BYTES;
    const u32 to = address_of(stage.records(band_row));
    if constexpr (WEIGHT_FORMAT == FP8_BLOCKS) {
      if (threadIdx.x % 8 == 0) copy_word_async(to, from, true);
    } else if constexpr (IS_4_BIT) {
#pragma unroll
      for (int first = 0; first < BAND_RECORD_BYTES; first += 8 * 16) {
        const int at = first + threadIdx.x % 8 * 16;
        const bool is_inside = column + at / max(Weights::RECORD_BYTES, 1) * WEIGHT_GROUP < matmul.width();
        if (at < BAND_RECORD_BYTES) copy_async(to + at, from + (is_inside ? at : 0), is_inside);
      }
    }
  }
};

// Rows past the task's choices or past the last output keep what the stage held before. Their results are never stored.
__device__ inline void load_tasks(const Matmul& matmul, const Maps& maps, const Lists& lists, int warp) {
  const int own_row = threadIdx.x / 8, own_chunk = threadIdx.x % 8;  // The inputs are copied 16 rows at a time.
  const u32 row_bytes = matmul.width() * INPUT_BYTES;
  const u32 tasks_per_tile = (matmul.num_outputs + TASK_OUTPUTS - 1) / TASK_OUTPUTS;
  const Tiles<UNIT, UNITS> tiles(lists.lengths);
  Stage stage{0};
  for (u32 number = blockIdx.x;; number += gridDim.x) {
    const Tile tile = tiles.find(number / tasks_per_tile);
    if (!tile.count) break;
    const int first_output = number % tasks_per_tile * TASK_OUTPUTS;
    const Task task{tile.expert, tile.expert * lists.capacity + tile.first, tile.count, first_output};
    u32 choices[TILE / 16];
#pragma unroll
    for (int i = 0; i < TILE / 16; i++)
      choices[i] = lists.choices[task.first_choice + min(16 * i + own_row, task.count - 1)];
    const WeightLoader weights(matmul, task, warp, tile.is_whole_list);
#pragma unroll 1
    for (int column = 0; column < matmul.width(); column += COLUMNS, stage.n++) {
      stage.await_emptied();
      if (threadIdx.x == 0) stage.task() = task;
      weights.copy_box(maps, stage, column), weights.copy_records(stage, column);
#pragma unroll
      for (int panel = 0; panel < INPUT_PANELS; panel++) {
        const u32 at = column * INPUT_BYTES + panel * PANEL_ROW_BYTES + own_chunk * 16;
        const char* from = static_cast<const char*>(matmul.input) + (at < row_bytes ? at : 0);
        const u32 to = stage.inputs(panel) + own_row * PANEL_ROW_BYTES + (own_chunk ^ own_row % 8) * 16;
#pragma unroll
        for (int i = 0; i < TILE / 16; i++)
          if (16 * i + own_row < task.count)
            copy_async(to + 16 * i * PANEL_ROW_BYTES, from + u64(matmul.input_row(choices[i])) * row_bytes, at < row_bytes);
      }
      stage.filled().arrive_after_copies();
    }
  }
  stage.await_emptied();
  if (threadIdx.x == 0) stage.task().count = 0;
  if (threadIdx.x % 32 == 0) stage.filled().arrive();
  stage.filled().arrive();
  await_own_copies();
}

__device__ inline void store_matrices_transposed(u32 to, const u32 (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(to), "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3]) : "memory");
}

// What turns a warp's products into rows of the output. Lane i holds what belongs to choice i of each unit.
struct Epilogue {
  static constexpr int VECTORS = 4 / HALVES;  // That the warp has of each choice's row.
  int choices[UNITS];
  float input_scales[UNITS];
  RowTerms terms[2][2];  // [band][half]

  __device__ Epilogue(const Task& task, const Lists& lists) {
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++)
      choices[unit] = lists.choices[task.first_choice + min(UNIT * unit + int(threadIdx.x) % 32, task.count - 1)];
  }

  __device__ void load_terms(const Matmul& matmul, const Task& task, const WarpProducts& products, const float* scales) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      terms[i / 2][i % 2] = matmul.terms(task.weight_row(matmul, products.first_row(i / 2) + i % 2 * 8 + products.lane / 4));
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) input_scales[unit] = IS_FP8 ? scales[matmul.input_row(choices[unit])] : 1;
  }

  __device__ static int swizzled(int choice, int vector) {
    return choice * VECTORS + (vector ^ choice * VECTORS / 8 % VECTORS);
  }

  __device__ void store(const Matmul& matmul, const Task& task, WarpProducts& products) {
    const int lane = products.lane, column = task.column(products.first_row(0)) + lane % VECTORS * VECTOR;
    uint4* staged = shared().results[products.warp];
#pragma unroll
    for (int i = 0; i < 4; i++) terms[i / 2][i % 2].factor *= products.block_scales[i / 2];
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
      if (UNIT * unit >= task.count) break;
#pragma unroll
      for (int four = 0; four < VECTORS; four++) {
        u32 matrices[4];
#pragma unroll
        for (int i = 0; i < 4; i++) matrices[i] = results(matmul, products, unit, (4 * four + i) / VECTORS, i % VECTORS);
        const int pointed = 4 * four + lane / 8, place = pointed / VECTORS * 8 + lane % 8;
        store_matrices_transposed(address_of(staged + swizzled(place, pointed % VECTORS)), matrices);
      }
      __syncwarp();
      uint4 vectors[VECTORS];
      Element* outputs[VECTORS];
#pragma unroll
      for (int i = 0; i < VECTORS; i++) {
        const int place = (32 * i + lane) / VECTORS;
        vectors[i] = staged[swizzled(place, lane % VECTORS)];
        outputs[i] = matmul.output_of(__shfl_sync(ALL_LANES, choices[unit], place)) + column;
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < VECTORS; i++)  // L2 drops these first, and so keeps the operands that other tasks share.
        if (UNIT * unit + (32 * i + lane) / VECTORS < task.count && column < matmul.num_outputs)
          __stcs(reinterpret_cast<uint4*>(outputs[i]), vectors[i]);
    }
  }

  // The lane's two elements of the 8 x 8 results for a vector of outputs, and for eight of the unit's choices.
  __device__ u32 results(const Matmul& matmul, WarpProducts& products, int unit, int eight, int vector) const {
    float values[2];
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
      const float scale = IS_FP8 ? __shfl_sync(ALL_LANES, input_scales[unit], 8 * eight + products.lane % 4 * 2 + odd) : 1;
      auto projection = [&](int band) {
        return terms[band][vector % 2](products.sum(band, vector % 2, UNIT / 8 * unit + eight, odd) * scale);
      };
      values[odd] = IS_GATED ? matmul.gated(projection(0), projection(1)) : activate(projection(vector / 2));
    }
    return pack(values[0], values[1]);
  }
};

__device__ inline void compute_tasks(const Matmul& matmul, const Lists& lists, const float* input_scales, int warp) {
  const u32 turns = (matmul.width() + COLUMNS - 1) / COLUMNS;
  for (u32 first = 0;; first += turns) {
    Stage{first}.await_filled();
    const Task task = Stage{first}.task();
    // Through a shuffle, so the compiler knows that a warp stays together.
    const int count = __shfl_sync(ALL_LANES, task.count, 0);
    if (!count) return;
    if (__shfl_sync(ALL_LANES, task.column(warp / 4 * 128) >= matmul.num_outputs, 0)) {
      for (Stage stage{first}; stage.n < first + turns; stage.n++) stage.await_filled(), stage.release();
      continue;
    }
    Epilogue epilogue(task, lists);
    WarpProducts products{warp};
    products.multiply(count, first, first + turns, [&] { epilogue.load_terms(matmul, task, products, input_scales); });
    epilogue.store(matmul, task, products);
  }
}

// FP8 inputs have a scale for each row.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
grouped_matmul(const __grid_constant__ Maps maps, const __grid_constant__ Matmul matmul, const Lists lists,
               const float* input_scales) {
  let_next_kernel_start();
  if (threadIdx.x < STAGES) {
    Stage{threadIdx.x}.filled().open(LOADING_THREADS + BOXES), Stage{threadIdx.x}.emptied().open(COMPUTING_WARPS);
    publish_to_products();
  }
  __syncthreads();
  await_previous_kernel();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp < LOADING_THREADS / 32) {
    lower_registers<56>();
    load_tasks(matmul, maps, lists, warp);
  } else {
    raise_registers<224>();
    compute_tasks(matmul, lists, input_scales, warp - LOADING_THREADS / 32);
  }
}
EXPORT(grouped_matmul, THREADS, sizeof(Shared))
