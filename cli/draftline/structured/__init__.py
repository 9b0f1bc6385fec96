"""Structured output: holds a reply to a JSON Schema, a grammar or the tools on offer."""
