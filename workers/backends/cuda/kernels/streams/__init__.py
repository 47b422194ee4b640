"""Several residual streams, and n-gram tables."""
