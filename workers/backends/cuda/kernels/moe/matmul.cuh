// One of the two grouped matmuls: output[choice] = input[its row] @ weights[its expert]^T.
//
// The compiler defines the weights' format, IS_DOWN, IS_GATED, IS_CLAMPED and ACTIVATION. The input of the first matmul
// has a row for each token, and that of the one that IS_DOWN a row for each choice. An expert that IS_GATED is two
// halves, its gate above its up.
#pragma once
#include "common/activation.cuh"
#include "common/formats.cuh"
#include "moe/moe.cuh"

using Weights = PackedMatrix<WEIGHT_FORMAT, WEIGHT_GROUP, WEIGHT_BLOCK_ROWS>;
constexpr int HALVES = IS_GATED ? 2 : 1;

// What turns a row's product into its projection.
struct RowTerms {
  float factor, bias;

  __device__ float operator()(float product) const { return product * factor + bias; }
};

// A row of weights: which of the matrices of a Matmul has it, and where.
struct WeightRow {
  int matrix, index;
};

struct Matmul {
  Weights matrices[3];  // All routed experts, and each half of the shared one.
  Element* output;
  const void* input;
  const Element* bias;  // It may be null, and is so with a shared expert.
  int num_outputs;
  float limit, alpha;  // Of the clamped SwiGLU.

  __device__ int width() const { return matrices[0].width; }
  __device__ static int input_row(int choice) { return IS_DOWN ? choice : choice / PLACES; }
  __device__ const Element* input_of(int choice) const {
    return static_cast<const Element*>(input) + u64(input_row(choice)) * width();
  }
  __device__ Element* output_of(u32 choice) const { return output + u64(choice) * u32(num_outputs); }

  // Past the last output, rows repeat it.
  __device__ WeightRow row(int expert, int half, int column) const {
    column = min(column, num_outputs - 1);
    return is_shared(expert) ? WeightRow{1 + half, column}
                             : WeightRow{0, (expert * HALVES + half) * num_outputs + column};
  }

  // A band is 16 rows of weights: 8 of the gate and the same 8 of the up, or simply 16 in a row.
  static constexpr int BAND_OUTPUTS = 16 / HALVES;
  __device__ static int band_column(int band, int row) { return band * BAND_OUTPUTS + row % BAND_OUTPUTS; }
  __device__ WeightRow band_row(int expert, int band, int of_band) const {
    return row(expert, of_band / BAND_OUTPUTS, band_column(band, of_band));
  }

  __device__ const unsigned char* data_of(WeightRow row) const { return matrices[row.matrix].row_data(row.index); }
  __device__ const unsigned char* records_of(WeightRow row) const { return matrices[row.matrix].record(row.index, 0); }

  __device__ RowTerms terms(WeightRow row) const {
    return {matrices[row.matrix].row_factor(row.index), bias ? float(bias[row.index]) : 0};
  }

  __device__ float gated(float gate, float up) const {
    if (!IS_CLAMPED) return activate(gate) * up;
    gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;  // NaN stays NaN.
    return times_sigmoid(gate, alpha * gate) * (up + 1);
  }
};
