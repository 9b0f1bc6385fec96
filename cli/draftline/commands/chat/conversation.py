"""The messages of a chat, and how many of them the model still sees."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from draftline.errors import TooLongError
from draftline.text.messages import Message


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...] = ()
    """Without the system prompt, which is a setting."""
    forgotten: int = 0
    """How many of the first ones no longer fit in the context. They are still saved."""

    @property
    def seen(self) -> list[Message]:
        return list(self.messages[self.forgotten :])

    @property
    def turns(self) -> list[int]:
        """The index of the message that starts each turn."""
        return [at for at, message in enumerate(self.messages) if message["role"] == "user"]

    def saying(self, role: str, content: str) -> Self:
        return replace(self, messages=(*self.messages, {"role": role, "content": content}))

    def before(self, end: int) -> Self:
        return replace(
            self, messages=self.messages[:end], forgotten=self.forgotten if self.forgotten < end else 0
        )

    def fitted(self, count_tokens: Callable[[list[Message]], int], room: int) -> Self:
        """Returns the conversation with enough old turns forgotten to fit a prompt of `room` tokens.

        The last turn is never forgotten. Forgetting makes both models read everything again, so it frees
        enough for several more turns.
        """

        def fits(forgotten: int, limit: int) -> bool:
            try:
                return count_tokens(list(self.messages[forgotten:])) <= limit
            except TooLongError:
                return False

        if fits(self.forgotten, room):
            return self
        *earlier, kept = self.turns
        for start in reversed(earlier):
            if start <= self.forgotten or not fits(start, room * 2 // 3):
                break
            kept = start
        return replace(self, forgotten=kept)
