"""The drafters, and the planner that decides what they propose. No I/O."""
