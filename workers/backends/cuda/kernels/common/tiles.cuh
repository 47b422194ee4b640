// Tiles in shared memory: filled 16 bytes at a time without passing through registers, and read as mma fragments.
#pragma once
#include "common/common.cuh"

// Zeros where `is_valid` is false, so that leftovers, NaN included, never enter a product.
__device__ inline void copy_async(u32 to, const void* from, bool is_valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(is_valid ? 16 : 0));
}

__device__ inline void copy_half_async(u32 to, const void* from, bool is_valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(is_valid ? 8 : 0));
}

__device__ inline void copy_word_async(u32 to, const void* from, bool is_valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(is_valid ? 4 : 0));
}

__device__ inline void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void await_copies() {
  await_own_copies();
  __syncthreads();
}

// From shared to global memory. The compiler would split a plain store of this into four.
__device__ inline void copy_out(Element* to, const char* from) { __stcg(reinterpret_cast<uint4*>(to), load(from)); }

__device__ inline uint4 load_matrices(u32 from) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(from));
  return m;
}

__device__ inline uint4 load_matrices_transposed(u32 from) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(from));
  return m;
}
