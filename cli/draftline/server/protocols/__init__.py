"""The HTTP APIs that the server speaks, one in each file, and what they have in common."""
