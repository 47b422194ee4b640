// For layers with a sliding window.
#define WITH_WINDOW
#include "decode_attention.cu"
