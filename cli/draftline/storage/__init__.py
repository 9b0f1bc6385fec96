"""Where draftline keeps its files, and how it reads and writes the small ones in its cache."""
