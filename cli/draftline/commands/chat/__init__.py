"""A conversation: its turns, its commands, and its file."""
