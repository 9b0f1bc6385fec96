"""Ways to decide each round's draft, one a file. Each subclasses `draft.Strategy`, which is `off`."""
