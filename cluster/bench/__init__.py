"""Measures an engine in this process, or any OpenAI server, with the same workloads and statistics."""
