"""The HTTP server of `draftline serve`, which gives the engine OpenAI's and Anthropic's APIs."""
