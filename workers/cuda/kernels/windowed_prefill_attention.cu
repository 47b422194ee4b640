// For layers with a sliding window.
#define WITH_WINDOW
#include "prefill_attention.cu"
