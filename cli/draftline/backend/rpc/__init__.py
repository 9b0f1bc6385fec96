"""Both ends of a connection to a worker. They relay llama.cpp's RPC protocol, and make it fail gracefully."""
