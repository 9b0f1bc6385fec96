"""A state machine that follows a reply through its prose and its tool calls. Its states are immutable."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from draftline.structured.schema.compiler import compile_schema
from draftline.structured.tool_calls.arguments import Arguments, Gemma, Json, Tags, shared_start
from draftline.text.reasoning import Format, Marks
from draftline.text.tools.definitions import Offer, Tool
from draftline.text.tools.formats import CallFormat

SPACE = " \t\r\n"
_START, _ALPHANUMERIC = "\U0010ffff", "\U0010fffe"
"""Beyond any vocabulary's symbols."""
_ID_LENGTH = 9

_Way = tuple[str, Tool | None]
"""Text that may come next, and the tool whose arguments follow it. With none, the reply ends there."""


class CallGrammar:
    """What the calls of one request may be: a format's texts as symbols, and each tool's schema."""

    def __init__(
        self, offer: Offer, form: CallFormat, reasoning: Format | None, control_tokens: Mapping[str, int]
    ) -> None:
        quote = '<|"|>' if form.syntax == "gemma" else ""
        marks = Marks(control_tokens, [*form.opens, form.closes, *(reasoning or ()), quote])
        self.marked = marks.tokens

        def symbols(text: str, name: str = "") -> str:
            text = marks.in_text(text).replace("{start}", _START)
            return text.replace("{id}", _ALPHANUMERIC * _ID_LENGTH).replace("{name}", name)

        tools, self._syntax, self._quote = offer.callable, form.syntax, symbols(quote)
        self.markers = {
            False: tuple({symbols(marker, tool.name) for marker in form.markers for tool in offer.tools}),
            # The arguments begin after an opening's last symbol, which `Calls` has to see.
            True: tuple(symbols(form.in_thought, tool.name)[:-1] for tool in tools if form.in_thought),
        }
        """Keyed by whether the model is reasoning. So is `marker_starts`."""
        every = [marker for own in self.markers.values() for marker in own]
        self.marker_ends = "".join(sorted({marker[-1] for marker in every}))
        self.marker_starts = {
            key: {marker[: at + 1] for marker in own for at in range(len(marker))}
            for key, own in self.markers.items()
        }
        self.first: list[_Way] = [(symbols(opens, tool.name), tool) for opens in form.opens for tool in tools]
        self.later: list[_Way] = [(symbols(form.closes + form.ends), None)]
        if form.again and offer.is_parallel:
            self.later += [(symbols(form.closes + form.again, tool.name), tool) for tool in tools]
        self.reasoning = reasoning and marks.in_format(reasoning)
        self.longest = 1 + max(map(len, [*every, *(self.reasoning or ())]))
        schemas = {tool: compile_schema(tool.parameters, tool.subject, is_object=True) for tool in tools}
        self.starts = {tool: schema.start() for tool, schema in schemas.items()}
        self._types = {tool: cache(schema.types_of_property) for tool, schema in schemas.items()}

    def arguments(self, tool: Tool) -> tuple[Arguments, str]:
        """Returns the first state of a call's arguments, and the JSON that has been implied by then."""
        if self._syntax == "json":
            return Json(), ""
        return Gemma(self._quote) if self._syntax == "gemma" else Tags(self._types[tool]), "{"

    def prose(self, *, is_thinking: bool) -> "Prose":
        return Prose(self, "" if is_thinking else _START, is_thinking)

    def calls(self) -> "Calls":
        """Returns the first state of a reply that has to start with a call."""
        return Calls(self, [(space + text, tool) for space in ("", " ") for text, tool in self.first])


class Prose(NamedTuple):
    """The part of a reply before any call. Within the reasoning, a mere tag is only text."""

    grammar: CallGrammar
    tail: str
    is_thinking: bool = False

    def step(self, symbol: str) -> "Prose | Calls":
        grammar, reasoning = self.grammar, self.grammar.reasoning
        if self.tail == _START and symbol in SPACE:
            return self
        tail = (self.tail + symbol)[-grammar.longest :]
        if reasoning and self.is_thinking:
            if tail.endswith(reasoning.closes):
                return grammar.prose(is_thinking=False)
        elif reasoning:
            if tail == _START + reasoning.opens or (reasoning.reopens and tail.endswith(reasoning.reopens)):
                return grammar.prose(is_thinking=True)
            if reasoning.next_message and tail.endswith(reasoning.next_message):
                return grammar.prose(is_thinking=False)
        if not tail.endswith(markers := grammar.markers[self.is_thinking]):
            return Prose(grammar, tail, self.is_thinking)
        marker = next(filter(tail.endswith, markers)).removeprefix(_START)
        return Calls(
            grammar, [(text[len(marker) :], tool) for text, tool in grammar.first if text.startswith(marker)]
        )

    @property
    def doubtful(self) -> int:
        """How many of the last symbols may be the start of a marker."""
        for at in range(len(self.tail)):
            if self.tail[at:] in self.grammar.marker_starts[self.is_thinking]:
                return len(self.tail[at:].removeprefix(_START))
        return 0


class Step(NamedTuple):
    place: "Calls"
    json: str = ""
    begun: Tool | None = None


class Calls(NamedTuple):
    """The part of a reply from the first call's marker to the end."""

    grammar: CallGrammar
    ways: list[_Way]
    arguments: Arguments | None = None

    def step(self, symbol: str) -> Step | None:
        grammar = self.grammar
        if self.arguments is not None:
            if not (moved := self.arguments.step(symbol)):
                return None
            return Step(
                Calls(grammar, grammar.later) if moved[0].is_done else Calls(grammar, [], moved[0]), moved[1]
            )
        fitting = (symbol, _ALPHANUMERIC) if symbol.isascii() and symbol.isalnum() else (symbol,)
        ways = [(text[1:], tool) for text, tool in self.ways if text.startswith(fitting)]
        for text, tool in ways:
            if tool and not text:
                arguments, json = grammar.arguments(tool)
                return Step(Calls(grammar, [], arguments), json, tool)
        return Step(Calls(grammar, ways)) if ways else None

    @property
    def is_complete(self) -> bool:
        return ("", None) in self.ways

    def expected(self) -> str:
        """Returns the text that has to come next, outside the arguments."""
        return shared_start([text for text, _ in self.ways]).partition(_ALPHANUMERIC)[0]
