"""llama.cpp. The only package that imports `llama_cpp` or `ctypes`."""
