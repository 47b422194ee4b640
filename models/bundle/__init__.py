"""Bundles: folders that hold a checkpoint and its engine plans, under a manifest with checksums."""
