"""Defines the error that says why our CPU kernels cannot be used."""


class UnavailableError(Exception):
    """The kernels cannot be used. `cause` and `fix` are clauses, to be put into a sentence."""

    def __init__(self, cause: str, fix: str = "use --kernels off") -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix
