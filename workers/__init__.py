"""The data plane: scheduler, KV blocks, engine loop, backends and communicators."""
