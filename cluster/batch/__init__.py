"""Batch work from Python, with no server. The names in `__all__` are public; the modules are not."""

from shardline.cluster.batch.model import Model
from shardline.models.errors import InputError, ShardlineError

__all__ = ["InputError", "Model", "ShardlineError"]
