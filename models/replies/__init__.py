"""What a chat model writes besides its answer, reasoning and tool calls: how to read it, and how to enforce it."""
