"""The topology file: which models to serve, and how each is spread over ranks."""
