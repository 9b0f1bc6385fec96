"""Text in and out: files, chat templates, UTF-8 streaming and stop strings."""
