"""The adapters' matmuls."""
