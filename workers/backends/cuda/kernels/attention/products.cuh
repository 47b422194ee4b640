// The wgmma instructions of attention. Each starts c[64 x n] = a b or, if it `adds`, c += a b, over 32 bytes of a's rows.
// A warp holds 16 rows of `c`, and of an `a` that is in registers, laid out as for mma.
#pragma once
#include "attention/cells.cuh"
#include "common/wgmma_gemm.cuh"

#define NAMES_80 NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41"
#define SUMS_80(i) SUMS_64(i), FOUR(i + 8), FOUR(i + 9)
#define OPERAND_TYPES "k16.f32." OPERAND_TYPE "." OPERAND_TYPE

// `b` and `adds` pose as results only to be numbered first. `a_names` are the numbers that follow those of the sums.
#define WGMMA(n, types, a_names, transposes, ...)                                                               \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %1, 0; wgmma.mma_async.sync.aligned.m64n" #n types " {"    \
               NAMES_##n "}, " a_names ", %0, adds, 1, 1" transposes "; }" : "+l"(b), "+r"(adds), SUMS_##n(0) : __VA_ARGS__)
#define FROM_REGISTERS(name, n, types, a_names, transposes)                            \
  __device__ inline void name(float (&c)[n / 8][4], const uint4& a, u64 b, int adds) { \
    WGMMA(n, types, "{" a_names "}", transposes, "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)); \
  }
#define FROM_SHARED(name, n, a_name)                                          \
  __device__ inline void name(float (&c)[n / 8][4], u64 a, u64 b, int adds) { \
    WGMMA(n, OPERAND_TYPES, a_name, ", 0, 0", "l"(a));                        \
  }

// A tile's rows are tokens. So keys are b^T, as wgmma expects, and values are b itself.
FROM_REGISTERS(multiply_keys, 128, OPERAND_TYPES, "%66, %67, %68, %69", ", 0")
FROM_REGISTERS(multiply_fp8_keys, 128, "k32.f32.e4m3.e4m3", "%66, %67, %68, %69", "")
FROM_SHARED(multiply_keys, 32, "%18")
FROM_SHARED(multiply_keys, 80, "%42")
FROM_REGISTERS(multiply_values, 64, OPERAND_TYPES, "%34, %35, %36, %37", ", 1")
FROM_REGISTERS(multiply_values, 128, OPERAND_TYPES, "%66, %67, %68, %69", ", 1")
FROM_REGISTERS(multiply_values, 256, OPERAND_TYPES, "%130, %131, %132, %133", ", 1")

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
