"""The adapters' matmuls."""

from shardline.workers.backends.cuda.graph.launch import Rows

ROWS: Rows = {}
