"""The page at `/`. Its files hold no data: the browser gets that from /cluster and /metrics."""
