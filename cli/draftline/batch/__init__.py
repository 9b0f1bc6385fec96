"""Every prompt of a file, answered into another that a rerun continues."""
