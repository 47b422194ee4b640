"""Attention over a compressed cache."""

from shardline.workers.backends.cuda.graph.launch import Rows

ROWS: Rows = {}
