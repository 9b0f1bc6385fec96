"""What a person sees: notes, progress, the streamed answer and its summary."""
