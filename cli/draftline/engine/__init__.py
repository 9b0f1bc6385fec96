"""The engine: it takes requests from any thread, runs them on the loaded models, and returns replies."""
