"""Kernels for a vision tower, and for the rows that it hands to the decoder."""
