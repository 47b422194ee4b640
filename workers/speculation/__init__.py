"""Drafts by a network, as both backends see them: opening a draft model, and the steps of its passes."""
