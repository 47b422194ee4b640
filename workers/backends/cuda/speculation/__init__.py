"""Speculation on a GPU: what runs before and after the graphs of a step that has guesses or drafts."""
