"""Pictures on their way to a tower: their files, their place in a prompt, and their patches."""
