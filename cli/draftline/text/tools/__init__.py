"""Tool calls: what a model is told about its tools, and how its calls are read and held to their schemas."""
