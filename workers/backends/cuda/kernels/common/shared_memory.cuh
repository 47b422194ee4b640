// A block's dynamic shared memory, for the kernels that lay it out by offsets. Swizzled tiles need its alignment.
#pragma once
#include "common/common.cuh"

extern __shared__ __align__(1024) char shared[];

__device__ inline u32 shared_address(u32 offset) { return __cvta_generic_to_shared(shared) + offset; }
