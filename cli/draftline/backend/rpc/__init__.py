"""Connects clients to workers. Both ends relay llama.cpp's RPC protocol, and make it fail gracefully."""
