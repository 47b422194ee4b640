"""The choice of tokens for sparse attention."""

from shardline.workers.backends.cuda.graph.launch import Rows

ROWS: Rows = {}
