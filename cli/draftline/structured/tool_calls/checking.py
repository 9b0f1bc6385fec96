"""Constrains a reply with tools: its prose is free, and from the first marker on it must be valid calls."""

from typing import NamedTuple

from draftline.structured.schema.compiler import JsonPrefix
from draftline.structured.tool_calls.calls import Calls, Prose


class ReplyPrefix(NamedTuple):
    """The start of a valid reply. Implements `token_masks.Prefix`."""

    place: Prose | Calls
    json: JsonPrefix | None = None
    """The arguments of the latest call."""

    @property
    def watched(self) -> str | None:
        return self.place.grammar.marker_ends if isinstance(self.place, Prose) else None

    def after(self, more: str) -> "ReplyPrefix | None":
        place, json, unchecked = self.place, self.json, ""
        for symbol in more:
            if isinstance(place, Prose):
                if isinstance(place := place.step(symbol), Calls) and not place.ways:
                    return None  # It is the marker of a tool that may not be called.
                continue
            if not (step := place.step(symbol)):
                return None
            if step.begun:
                if json and not json.after(unchecked):
                    return None
                json, unchecked = place.grammar.starts[step.begun], ""
            place, unchecked = step.place, unchecked + step.json
        if json and not (json := json.after(unchecked)):
            return None
        outlooks = place.arguments.outlooks() if isinstance(place, Calls) and place.arguments else []
        if json and outlooks and not any(map(json.after, outlooks)):
            return None
        return ReplyPrefix(place, json)

    @property
    def is_complete(self) -> bool:
        # SmolLM3 may stop once it has reasoned that it should call a tool, which leaves an empty reply.
        return not self.place.is_thinking if isinstance(self.place, Prose) else self.place.is_complete

    def expected(self) -> str:
        if isinstance(self.place, Prose):
            return ""
        arguments = self.place.arguments
        return arguments.expected(self.json.expected) if arguments and self.json else self.place.expected()
