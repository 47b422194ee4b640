"""Example topology files and their JSON Schema."""
