"""One module per model family, imported on demand by the registry."""
