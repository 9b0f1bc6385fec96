"""Sources of drafts, one a file. Each implements `draft.Drafter`."""
