// What GEMMs on Hopper share: TMA copies into shared memory, and wgmma with both operands there.
// The operands are Elements or, if the compiler defines IS_FP8 as 1, e4m3.
#pragma once
#include "common/wgmma.cuh"

// What turns a product into a projection. Only FP8 has scales, and the other two may be null.
struct Terms {
  const float* scales;
  const Element *bias, *addend;
};

// A CUtensorMap of a matrix, whose boxes have rows of 128 bytes and land swizzled as a panel of wgmma.cuh.
struct alignas(64) Matrix {
  u64 opaque[16];

  __device__ void prefetch_map() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  __device__ void copy_box(u32 to, int row, int column, Barrier filled) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(this), "r"(column), "r"(row), "r"(filled.address) : "memory");
  }

  // The box is read once, so L2 drops it first.
  __device__ void stream_box(u32 to, int row, int column, Barrier filled) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(this), "r"(column), "r"(row), "r"(filled.address), "l"(evict_first()) : "memory");
  }

  // To the same place and barrier in every block whose rank has a bit in `ranks`.
  __device__ void share_box(u32 to, int row, int column, Barrier filled, unsigned short ranks) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(this), "r"(column), "r"(row), "r"(filled.address), "h"(ranks) : "memory");
  }
};

#define NAMES_16 "%2, %3, %4, %5, %6, %7, %8, %9"
#define NAMES_32 NAMES_16 ", %10, %11, %12, %13, %14, %15, %16, %17"
#define NAMES_64 NAMES_32 ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define NAMES_128                                                                             \
  NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49" \
           ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define NAMES_192                                                                              \
  NAMES_128 ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81" \
            ", %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97"
#define NAMES_224 \
  NAMES_192 ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113"
#define NAMES_256 \
  NAMES_224 ", %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129"
#define SUMS_16(i) FOUR(i), FOUR(i + 1)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 2)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 4)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 8)
#define SUMS_192(i) SUMS_128(i), SUMS_64(i + 16)
#define SUMS_224(i) SUMS_192(i), SUMS_32(i + 24)
#define SUMS_256(i) SUMS_128(i), SUMS_128(i + 16)

#if IS_FP8
#define PRODUCT_TYPES "k32.f32.e4m3.e4m3"
#define PRODUCT_FLAGS "1, 1, 1"
#else
#define PRODUCT_TYPES "k16.f32." MMA_TYPE "." MMA_TYPE
#define PRODUCT_FLAGS "1, 1, 1, 0, 0"
#endif

// Starts c[64 x n] += a b^T over 32 bytes of their rows. The descriptors pose as results only to be numbered first.
#define START_PRODUCT(n)                                                                                       \
  __device__ inline void start_product(float (&c)[n / 8][4], u64 a, u64 b) {                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n PRODUCT_TYPES " {" NAMES_##n "}, %0, %1, " PRODUCT_FLAGS ";" \
                 : "+l"(a), "+l"(b), SUMS_##n(0));                                                             \
  }
START_PRODUCT(32) START_PRODUCT(64) START_PRODUCT(128) START_PRODUCT(192) START_PRODUCT(224) START_PRODUCT(256)

// The same in 16 bits with `a` in registers, as a warp's 16 rows of an mma. Its registers must keep their values until
// the product has been awaited. The operands after the sums have the numbers in `a_names`.
#define START_REGISTER_PRODUCT(n, a_names)                                                                         \
  __device__ inline void start_product(float (&c)[n / 8][4], const uint4& a, u64 b) {                              \
    u64 first = b;                                                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." MMA_TYPE "." MMA_TYPE " {" NAMES_##n "}, "      \
                 "{" a_names "}, %1, 1, 1, 1, 0;"                                                                  \
                 : "+l"(first), "+l"(b), SUMS_##n(0) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));                    \
  }
START_REGISTER_PRODUCT(16, "%10, %11, %12, %13")
START_REGISTER_PRODUCT(32, "%18, %19, %20, %21")
START_REGISTER_PRODUCT(64, "%34, %35, %36, %37")
START_REGISTER_PRODUCT(128, "%66, %67, %68, %69")
START_REGISTER_PRODUCT(192, "%98, %99, %100, %101")
START_REGISTER_PRODUCT(256, "%130, %131, %132, %133")

// Starts c += a b^T over whole rows of two panels, as one group of products.
template <int N>
__device__ inline void start_panel_product(float (&c)[N][4], u32 a, u32 b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int at = 0; at < PANEL_ROW_BYTES; at += 32) start_product(c, describe(a + at), describe(b + at));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
