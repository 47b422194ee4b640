"""Recordings as a speech model takes them, and the tokens that it answers with."""
