"""The gated delta rule and Mamba2."""

from shardline.workers.backends.cuda.graph.launch import Rows

ROWS: Rows = {}
