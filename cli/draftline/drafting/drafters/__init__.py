"""Sources of guesses, one a file. Each subclasses `drafter.Drafter`."""
