// The epilogue of the GEMMs in which a thread completes single outputs.
#pragma once
#include "common/activation.cuh"

// What turns a product into one output of a projection. A kernel may fetch it long before it has the product.
struct OutputTerms {
  float scale;
  Element bias{}, addend{};

  // Biases and addends may be null. `at` is the output's place among those of all tokens.
  __device__ void fetch(const Element* biases, const Element* addends, int row, u64 at) {
    if (biases) bias = biases[row];
    if (addends) addend = addends[at];
  }

  __device__ float applied_to(float product) const { return product * scale + float(bias) + float(addend); }
};

// Only a gated operation uses `up`, which gets no activation.
__device__ inline Element output_of(float product, const OutputTerms& terms, float up_product, const OutputTerms& up_terms) {
  return Element(activate(terms.applied_to(product)) * (IS_GATED ? up_terms.applied_to(up_product) : 1.f));
}
