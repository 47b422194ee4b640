// Causal attention for runs of query tokens over a paged cache, which is bound by the tensor cores.
// prefill.cuh describes how the work is cut, and each of the two kernels describes its own tiles.
#if USES_WGMMA
#include "attention/prefill_wgmma.cuh"
#else
#include "attention/prefill_mma.cuh"
#endif
