"""Several residual streams, and n-gram tables."""

from shardline.workers.backends.cuda.graph.launch import Rows

ROWS: Rows = {}
