"""Images in requests: where their files come from, and their place in a prompt."""
