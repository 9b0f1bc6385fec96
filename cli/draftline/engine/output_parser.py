"""Sets up how a reply is parsed and constrained: its reasoning, stop strings, grammar and tool calls."""

from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from draftline.backend.vocabulary import Vocabulary
from draftline.decoding.constraint import Constraint, Either, GrammarState
from draftline.engine.request import Request
from draftline.errors import InputError
from draftline.structured.gbnf import Grammar
from draftline.structured.reasoning import Anything, Budget, reasoning_first
from draftline.structured.token_masks import Alphabet, TokenMask
from draftline.text.detokenizer import Detokenizer
from draftline.text.messages import prefill_of
from draftline.text.reasoning import FORMATS, Format, Marks, mark_of
from draftline.text.tools.formats import CallFormat

if TYPE_CHECKING:
    from draftline.structured.tool_calls.calls import CallGrammar
    from draftline.structured.tool_calls.reading import CallReader

_MOST_STOPS, _LONGEST_STOP = 256, 4096
"""Each token is compared with every stop string, on the thread that serves all requests."""
_PROMPT_TAIL = 32
"""How many of a prompt's last tokens to search for an opening marker, even one spelt letter by letter."""


class Prompted(NamedTuple):
    """A prompt, and the formats in which it lets the model reason and call tools."""

    tokens: list[int]
    reasoning: Format | None = None
    calls: CallFormat | None = None


class Readers(NamedTuple):
    detokenizer: Detokenizer
    marked: frozenset[int]
    """The control tokens that the readers look for."""
    constraint: Constraint | None = None
    calls: "CallReader | None" = None


class OutputParsers:
    """Makes each request's `Readers`, and keeps the tables that depend only on the vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._marks = Marks(vocabulary.control_tokens, (text for one in FORMATS.values() for text in one))

    @cached_property
    def alphabet(self) -> Alphabet:
        vocabulary = self._vocabulary
        return Alphabet(vocabulary.pieces, vocabulary.control_tokens.values(), vocabulary.end_tokens)

    def start_of(self, grammar: Grammar) -> GrammarState:
        from draftline.structured.grammar_state import start_of  # Slow to import.

        return start_of(grammar, self.alphabet, partial(self._vocabulary.tokenize, parse_control=True))

    def start(self, request: Request, prompt: Prompted) -> Readers:
        """Returns the readers for one request.

        Without a grammar, a reply may start with reasoning in any known format, and not only in the prompt's.
        """
        settings = request.settings
        if len(settings.stop) > _MOST_STOPS or any(len(stop) > _LONGEST_STOP for stop in settings.stop):
            raise InputError(
                f"The limit is {_MOST_STOPS} stop strings of {_LONGEST_STOP:,} characters each: give fewer, "
                "or shorter ones."
            )
        if request.grammar or settings.raw:
            plain = [prompt.reasoning._replace(reopens="")] if prompt.reasoning else []
        else:
            plain = [*FORMATS.values()]
        formats = [self._marks.in_format(one) for one in plain]
        tail = "".join(map(self._text_of, prompt.tokens[-_PROMPT_TAIL:])).rstrip()
        prefill = prefill_of(request.messages) or ""
        opened = next((one for one in formats if tail.endswith(one.opens) or one.is_open_in(prefill)), None)
        skipped = next((one for one in formats if one.skip and tail.endswith(one.skip)), None)

        # A stop string that names a control token stops at that token, and at the same text.
        in_stops = Marks(self._vocabulary.control_tokens if settings.stop else {}, settings.stop)
        names = {in_stops.in_text(stop): stop for stop in settings.stop}
        stops = [*dict.fromkeys([*settings.stop, *names])]
        marked = in_stops.tokens | (self._marks.tokens if formats else frozenset())
        detokenizer = Detokenizer(stops, formats, opened, skipped, names)

        call_grammar, calls = None, None
        if request.offer and prompt.calls and (request.offer.callable or not request.grammar):
            from draftline.structured.tool_calls.calls import CallGrammar  # Slow to import.
            from draftline.structured.tool_calls.reading import CallReader

            form = prompt.calls
            if (
                request.grammar or request.offer.is_required
            ):  # Then the reasoning is free, and has to be closed.
                form = form._replace(in_thought="")
            call_grammar = CallGrammar(request.offer, form, prompt.reasoning, self._vocabulary.control_tokens)
            identity = settings.seed, hash(tuple(prompt.tokens))
            calls = CallReader(call_grammar.prose(is_thinking=bool(opened)), detokenizer, identity)
            marked |= call_grammar.marked
        start = self._allowed(request, call_grammar, prompt.reasoning, is_open=bool(opened))
        return Readers(detokenizer, marked, Constraint(start, len(prompt.tokens)) if start else None, calls)

    def _allowed(
        self, request: Request, call_grammar: "CallGrammar | None", reasoning: Format | None, *, is_open: bool
    ) -> GrammarState | None:
        """Returns the grammar state in which the reply starts, or None if the reply is unconstrained."""
        markers, ways = reasoning and self._marks.in_format(reasoning), []

        def after_reasoning(state: GrammarState, markers: Format | None) -> GrammarState:
            ends = self._vocabulary.end_tokens
            return reasoning_first(state, markers, self._text_of, ends, is_open=is_open) if markers else state

        must_call = bool(request.offer and request.offer.is_required)
        if isinstance(grammar := None if must_call else request.grammar, Grammar):
            ways.append(after_reasoning(self.start_of(grammar), markers))
        elif grammar:
            prefill = "" if is_open else prefill_of(request.messages) or ""
            begun = prefill.rpartition(reasoning.closes)[2] if reasoning else prefill
            if not (text := grammar.start().after(begun.lstrip().encode().decode("latin-1"))):
                raise InputError("The assistant's last message does not fit the schema: correct it.")
            ways.append(after_reasoning(TokenMask(self.alphabet, text), markers))
        if call_grammar:
            from draftline.structured.tool_calls.checking import ReplyPrefix

            if must_call or grammar:
                calls = TokenMask(self.alphabet, ReplyPrefix(call_grammar.calls()))
                ways.append(after_reasoning(calls, markers and markers.before_a_call()))
            else:
                ways.append(TokenMask(self.alphabet, ReplyPrefix(call_grammar.prose(is_thinking=is_open))))
        start = Either(ways) if len(ways) > 1 else next(iter(ways), None)
        if markers and (budget := request.settings.reasoning_budget) is not None:
            opens = "" if is_open else markers.opens
            return Budget(start or Anything(), self._text_of, opens, markers.closes, budget)
        return start

    def _text_of(self, token: int) -> str:
        """Returns the text by which a token is matched against the markers of reasoning, which are ASCII."""
        if token in self._marks.tokens:
            return mark_of(token)
        return self._vocabulary.piece(token).decode("latin-1") if token < self._vocabulary.size else ""
