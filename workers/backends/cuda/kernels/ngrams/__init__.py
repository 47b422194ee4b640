"""The look-up and the convolution of an n-gram table."""
