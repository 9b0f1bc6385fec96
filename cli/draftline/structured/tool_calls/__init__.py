"""Parses the tool calls in a reply, and holds them to their tools' schemas."""
