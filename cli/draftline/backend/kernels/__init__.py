"""draftline's CPU kernels: the C sources, their build, self-test and loader."""
