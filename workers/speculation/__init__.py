"""Speculative decoding: guess the next tokens of a request cheaply, and verify them all in one step."""
