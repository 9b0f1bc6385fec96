"""Turns a request into a job: it renders and tokenizes the prompt, and sets up the parsing of the answer."""

from draftline.decoding.job import PredictedText
from draftline.drafting.drafters.prediction import Copies, Prediction
from draftline.engine.loaded_pair import LoadedPair
from draftline.engine.notes import Notes
from draftline.engine.output import ModelFacts, Output
from draftline.engine.output_parser import Prompted
from draftline.engine.request import Request, ScoredCompletion
from draftline.errors import InputError
from draftline.settings.schema import Settings
from draftline.structured.gbnf import Grammar
from draftline.structured.options import read_grammar, read_offer
from draftline.text.files import read_setting
from draftline.text.messages import prefill_of
from draftline.text.prompts import PromptEncoder, read_template
from draftline.text.respelling import respelt
from draftline.text.template import ChatTemplate, Thinking
from draftline.text.tools.formats import TAUGHT


def check_options(settings: Settings) -> None:
    """Reads the files that options name, so that a mistake in them is reported before any download."""
    read_grammar(settings)
    if settings.tools:
        read_offer(settings)
    if settings.chat_template:
        read_template(settings.chat_template, settings.encoding)
    if settings.prediction:
        read_setting(settings.prediction, "prediction", settings.encoding)


class InputProcessor:
    """Several threads may use it at once."""

    def __init__(self, pair: LoadedPair, settings: Settings, notes: Notes) -> None:
        self._main, self._note_once = pair.main, notes.note
        self._vocabulary = vocabulary = pair.main.weights.vocabulary
        self._encoder = PromptEncoder(
            vocabulary, pair.main.context_size, pair.sandbox, is_largest=pair.has_full_context
        )
        self._parsers = pair.parsers
        self.usual_template = self._encoder.template(
            read_template(settings.chat_template, settings.encoding) if settings.chat_template else None
        )
        if settings.grammar and isinstance(grammar := read_grammar(settings), Grammar):
            self._parsers.start_of(grammar)

    def prepare(self, request: Request) -> Output:
        """Checks a request, and returns its empty output, whose job is not submitted yet."""
        prompt, main, vocabulary = self.encode(request), self._main, self._vocabulary
        if (highest := max(request.settings.biases, default=0)) >= vocabulary.size:
            raise InputError(
                f"--logit-bias names {highest}, which is no token: use 0 to {vocabulary.size - 1}."
            )
        detokenizer, marked, constraint, calls = self._parsers.start(request, prompt)
        facts = ModelFacts(
            main.context_size,
            vocabulary.end_tokens,
            vocabulary.piece,
            marked,
            main.weights.uses_kernels,
            lambda: main.node_left is not None,
        )
        output = Output(prompt.tokens, request.settings, facts, detokenizer, constraint, calls)
        if isinstance(request.completion, ScoredCompletion):
            output.job.prompt_scores = []
        if request.prediction and request.settings.drafts_with(Prediction.name):
            output.job.prediction = PredictedText(
                vocabulary.tokenize(request.prediction, parse_control=False)
            )
        elif request.prediction:
            self._note_once("--prediction is not used, as --strategy or --drafters rules it out.")
        elif request.settings.strategy == "auto" and request.settings.drafts_with(Copies.name):
            calls_in_json = request.offer and prompt.calls and prompt.calls.syntax == "json"
            text = respelt(request.messages, in_json=bool(calls_in_json or request.grammar))
            output.job.copies = PredictedText(vocabulary.tokenize(text, parse_control=False) if text else ())
        return output

    def encode(self, request: Request, *, must_fit: bool = True) -> Prompted:
        if request.completion:
            return Prompted(self._encoder.encode_completion(*request.completion))
        settings = request.settings
        template = (
            None if settings.raw else self._encoder.template(request.template, settings.template_variables)
        )
        self._note_about(template, request)
        think = _think(request, template)
        tokens = self._encoder.encode(
            request.messages,
            template,
            raw=settings.raw,
            think=Thinking(think, settings.reasoning_effort),
            tools=request.offer.tools if request.offer else (),
            must_fit=must_fit,
        )
        reasoning = template.reasoning if template and think is not False else None
        return Prompted(tokens, reasoning, (template and template.calls) or TAUGHT)

    def _note_about(self, template: ChatTemplate | None, request: Request) -> None:
        settings, can_reason = request.settings, bool(template and template.reasoning)
        if not (template or settings.raw):
            self._note_once("The model has no chat template, so it continues the prompt as plain text.")
        if settings.think is not None and not can_reason:
            self._note_once(
                "--think and --no-think change nothing here, as the chat template has no such switch."
            )
        if settings.reasoning_budget is not None and not can_reason:
            self._note_once("--reasoning-budget changes nothing here, as the chat template has no reasoning.")
        if settings.reasoning_effort and not (template and template.knows_effort):
            self._note_once("--reasoning-effort changes nothing here, as the chat template does not know it.")
        if request.offer and not (template and template.calls):
            self._note_once(
                "The chat template has no known format for tool calls, so the system prompt teaches one."
            )


def _think(request: Request, template: ChatTemplate | None) -> bool | None:
    """Whether the model is to reason. None leaves that to its template."""
    settings = request.settings
    if not (template and (reasoning := template.reasoning)):
        return False if request.grammar and settings.think is None else settings.think
    if prefill := prefill_of(request.messages):  # A prefill starts the answer, unless it opens reasoning.
        return prefill.lstrip().startswith(reasoning.opens)
    if request.offer and reasoning.next_message:  # To skip gpt-oss's reasoning is to skip its calls too.
        return settings.think or None
    # With a grammar, a model thinks only if it is asked to, or if it was trained always to.
    is_asked = (settings.reasoning_effort and template.knows_effort) or settings.reasoning_budget
    if request.grammar and settings.think is None and not (is_asked or reasoning.skip):
        return False
    return settings.think
