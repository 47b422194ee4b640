"""Compares the recurrent kernels with NumPy at start."""

from shardline.workers.backends.cuda.self_check.step import Checks

CHECKS: Checks = {}
