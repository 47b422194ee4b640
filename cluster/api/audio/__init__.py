"""The routes that turn a recording into text."""
