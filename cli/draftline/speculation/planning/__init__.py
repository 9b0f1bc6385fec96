"""What `auto` learns as it runs, and the decisions that it takes from that."""
