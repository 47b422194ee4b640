"""Kernels that verify guesses and make them."""
