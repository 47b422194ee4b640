"""The kernels that only encoder-decoders have."""
