"""The scheduler, the state of each request, and how its tokens are picked. No I/O."""
