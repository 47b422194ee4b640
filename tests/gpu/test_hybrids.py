"""Whole hybrid models on the GPU, with every feature that keeps, copies or moves their states."""
