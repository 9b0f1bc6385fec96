"""`python -m draftline`."""

from draftline.commands.app import main

main()
