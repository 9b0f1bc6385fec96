"""How tools, earlier calls and their results are written into a prompt."""
