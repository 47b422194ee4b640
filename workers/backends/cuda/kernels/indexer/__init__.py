"""The choice of tokens for sparse attention."""
