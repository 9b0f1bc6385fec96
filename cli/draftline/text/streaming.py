"""From token bytes to text that is safe to show: whole characters, and nothing of a stop string."""

import codecs
from collections.abc import Sequence


class TextStreamer:
    """Holds back an unfinished character, and any ending that may yet become a stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.stopped = False
        self.decoded = 0
        """How many characters the tokens so far have made, those held back included."""
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, piece: bytes) -> str:
        """The text that this token makes final."""
        text = self._held + self._decoder.decode(piece)
        self.decoded += len(text) - len(self._held)
        hits = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self.stopped = bool(hits)
        if hits:
            self._held = ""
            return text[: min(hits)]
        final = next(at for at in range(len(text) + 1) if self._may_stop(text[at:]))
        self._held = text[final:]
        return text[:final]

    def finish(self) -> str:
        """What was held back in vain. Half a character, cut off by a token limit, is not text."""
        held, self._held = self._held, ""
        return held

    def _may_stop(self, ending: str) -> bool:
        return not ending or any(stop.startswith(ending) for stop in self._stops)
