"""What a reply with tools may be. Its prose is free, and from the first marker on it must be valid calls."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from draftline.structured.schema.language import JsonText
from draftline.structured.tool_calls.calls import Calls, Plan, Prose
from draftline.text.tools.definitions import Tool


class Checked(NamedTuple):
    """Implements `decoding.spelling.Text`."""

    place: Prose | Calls
    start_of: Callable[[Tool], JsonText]
    json: JsonText | None = None
    """The arguments of the latest call."""

    @classmethod
    def at(cls, place: Prose | Calls) -> "Checked":
        return cls(place, _starts(place.plan))

    @property
    def watched(self) -> str | None:
        return (
            "".join(sorted({one[-1] for one in self.place.plan.markers}))
            if isinstance(self.place, Prose)
            else None
        )

    def after(self, more: str) -> "Checked | None":
        place, json, unchecked = self.place, self.json, ""
        for symbol in more:
            if isinstance(place, Prose):
                place = place.step(symbol)
                continue
            if not (step := place.step(symbol)):
                return None
            if step.begun:
                if json and not json.after(unchecked):
                    return None
                json, unchecked = self.start_of(step.begun), ""
            place, unchecked = step.place, unchecked + step.json
        if json and not (json := json.after(unchecked)):
            return None
        outlooks = place.arguments.outlooks() if isinstance(place, Calls) and place.arguments else []
        if json and outlooks and not any(map(json.after, outlooks)):
            return None
        return Checked(place, self.start_of, json)

    @property
    def is_complete(self) -> bool:
        return isinstance(self.place, Prose) or self.place.is_complete

    def expected(self) -> str:
        if isinstance(self.place, Prose):
            return ""
        arguments = self.place.arguments
        return arguments.expected(self.json.expected) if arguments and self.json else self.place.expected()


def _starts(plan: Plan) -> Callable[[Tool], JsonText]:
    return cache(lambda tool: plan.languages[tool].start())
