"""`draftline bench`: whole replies, measured against each other."""
