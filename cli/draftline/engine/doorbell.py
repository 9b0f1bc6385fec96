"""How one thread wakes another that Ctrl-C may interrupt at any moment.

`threading.Event` is written in Python. A KeyboardInterrupt inside it can leave its lock held, and the thread
that next sets it then waits for ever. `SimpleQueue` is written in C, where that cannot happen.
"""

from queue import Empty, SimpleQueue


class Doorbell:
    """Only one thread may wait on it. Several rings may count as one."""

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, seconds: float | None = None) -> bool:
        """Returns whether it has rung since the last wait."""
        try:
            self._rings.get(timeout=seconds)
        except Empty:
            return False
        return True
