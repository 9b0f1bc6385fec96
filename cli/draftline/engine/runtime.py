"""The loaded models and their scheduler, behind an `Engine`. Only one thread at a time may call it."""

import re
import time
from contextlib import ExitStack

from draftline.backend.context import Context
from draftline.backend.library import AbortFlag
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.scheduler import Scheduler
from draftline.drafting.cost_model import GENTLE, STEEP
from draftline.drafting.drafters.prediction import Prediction
from draftline.drafting.planner import Planner
from draftline.engine.answer import Answer, ModelFacts
from draftline.engine.loop import EngineLoop
from draftline.engine.model_drafter import model_drafter
from draftline.engine.output_parser import OutputParsers, Prompted
from draftline.engine.prompt_cache import PromptCache
from draftline.engine.request import Request
from draftline.errors import InputError
from draftline.models.sampling_defaults import sampling_defaults
from draftline.placement.loading import Loader
from draftline.placement.pair import Pair, fetch_pair
from draftline.placement.planner_cache import PlannerCache
from draftline.reporting import Reporter
from draftline.settings.schema import MAX_CONTEXT, Settings
from draftline.structured.options import Grammar, read_grammar, read_offer
from draftline.text.files import read_setting
from draftline.text.messages import prefill_of
from draftline.text.prompts import PromptEncoder, read_template
from draftline.text.template import ChatTemplate, Sandbox, Thinking
from draftline.text.tools.formats import TAUGHT


class Runtime:
    """`batch_size` is how many requests to have room for in the caches, if `--parallel` does not say."""

    def __init__(self, settings: Settings, reporter: Reporter, batch_size: int = 1) -> None:
        self._reporter = reporter
        self._noted: set[str] = set()
        self._contexts: list[Context] = []
        self._abort = AbortFlag()
        self.memory: PlannerCache | None = None
        self._draft_sought = settings.drafts_with("model")
        self.prompt_cache = PromptCache(settings.prompt_cache_size * 1e9 if settings.prompt_cache else 0)
        # These options are read now, so that a mistake in them is reported before any download.
        grammar = read_grammar(settings.grammar, settings.json_schema)
        if settings.tools:
            read_offer(settings.tools, settings.tool_choice, parallel=True)
        template = read_template(settings.chat_template) if settings.chat_template else None
        if settings.prediction:
            read_setting(settings.prediction, "prediction")
        with ExitStack() as undo:
            self._resources = undo
            sandbox = Sandbox()
            self._resources.callback(lambda: sandbox.close())
            pair = fetch_pair(settings, reporter, with_draft=self._draft_sought)
            self._loader = Loader(settings, reporter, batch_size)
            self._resources.callback(self._loader.placer.leave_workers)
            self.sampling_defaults = sampling_defaults(pair.main)
            self.main = main = self._loader.main(pair, self._abort)
            self.vocabulary = main.weights.vocabulary
            slope = GENTLE if main.weights.uses_kernels or main.weights.offload else STEEP
            self.planner = Planner(main, time.perf_counter, slope)
            self.scheduler = Scheduler(
                self._cache_of(main), self.planner, time.perf_counter, settings.parallel
            )
            self.passes = EngineLoop(self.scheduler, self._abort.set)
            is_largest = main.context_size >= (pair.main.number("context_length") or MAX_CONTEXT)
            self._encoder = PromptEncoder(self.vocabulary, main.context_size, sandbox, is_largest=is_largest)
            self.can_reason = bool((usual := self._encoder.template(template)) and usual.reasoning)
            self.model_name = re.sub(r"-\d{5}-of-\d{5}$", "", pair.main.path.stem)
            self._reader = OutputParsers(self.vocabulary)
            if isinstance(grammar, Grammar):
                self._reader.grammars.start(*grammar)
            self._load_drafters(pair)
            self._resources = undo.pop_all()

    def tokenize(self, request: Request, *, must_fit: bool = True) -> list[int]:
        return self._prompt(request, must_fit=must_fit).tokens

    def prepare(self, request: Request) -> Answer:
        """Checks and tokenizes a request, and returns its answer, whose job is not submitted yet."""
        # Every pass checks its own model too. This fails sooner, and covers a draft model that makes no pass.
        for context in self._contexts:
            context.weights.check()
        prompt, main, vocabulary = self._prompt(request), self.main, self.vocabulary
        if (highest := max(request.settings.biases, default=0)) >= vocabulary.size:
            raise InputError(
                f"--logit-bias names {highest}, which is no token: use 0 to {vocabulary.size - 1}."
            )
        detokenizer, marked, constraint, calls = self._reader.start(request, prompt)
        self._ready_drafters(request.settings, len(prompt.tokens))
        facts = ModelFacts(
            main.context_size,
            vocabulary.end_tokens,
            vocabulary.piece,
            marked,
            main.weights.uses_kernels,
            lambda: main.node_left is not None,
        )
        answer = Answer(prompt.tokens, request.settings, facts, detokenizer, constraint, calls)
        if request.prediction and request.settings.drafts_with(Prediction.name):
            answer.job.prediction = vocabulary.tokenize(request.prediction, parse_control=False)
        elif request.prediction:
            self._note_once("--prediction is not used, as --strategy or --drafters rules it out.")
        return answer

    def reset(self) -> None:
        def forget() -> None:
            self.scheduler.drop_cancelled()
            self.scheduler.cache.forget()
            self.planner.forget()
            self.prompt_cache.is_read = False

        self.passes.call(forget)

    def close(self) -> None:
        """Frees the models. It first waits for any prompt that is being stored, unless Ctrl-C interrupts."""
        self._loader.placer.leave_workers()  # Otherwise closing could hang on a worker that is silent.
        try:
            self.passes.close()
        finally:
            self.prompt_cache.is_written = False
            self.passes.close()
            self._save_planner_state()
            self._resources.close()

    def _prompt(self, request: Request, *, must_fit: bool = True) -> Prompted:
        if request.completion:
            return Prompted(self._encoder.encode_completion(*request.completion))
        settings = request.settings
        template = None if settings.raw else self._encoder.template(request.template)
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

    def _cache_of(self, context: Context) -> KvCache:
        self._resources.callback(context.weights.close)
        self._contexts.append(context)
        return KvCache(context, self.prompt_cache.store_for(context))

    def _load_drafters(self, pair: Pair) -> None:
        caches: list[KvCache] = []

        def load() -> None:
            caches.append(self._cache_of(self._loader.draft(pair, self.main, self._abort)))

        if pair.draft and pair.draft.part and self.scheduler.jobs:
            self.passes.call(load)  # This draft uses the main model's weights, so load it between passes.
        elif pair.draft:
            load()
        self.memory = PlannerCache(pair, self._loader, self.main.weights)
        known = self.memory.recall()

        def start() -> None:
            for cache in caches:
                source = model_drafter(pair, self.scheduler.cache, cache)
                self.planner.sources[source.name] = source
            self.planner.start_from(known)

        self.passes.call(start)

    def _save_planner_state(self) -> None:
        if self.memory and self.planner.state.main.timed:
            self.memory.keep(self.planner.state.saved())

    def _ready_drafters(self, settings: Settings, prompt_length: int) -> None:
        """Loads the draft model if this request is the first to need it.

        It also tells the user, once, about anything that will keep a drafter from working.
        """
        if settings.drafts_with("model") and settings.draft and not self._draft_sought:
            pair = fetch_pair(settings, self._reporter, with_draft=True)
            self.passes.call(self._save_planner_state)
            self._load_drafters(pair)
            self._draft_sought = True
        if settings.strategy == "off":
            return
        draft = self._contexts[1] if settings.drafts_with("model") and self.planner.sources else None
        if not draft and {*settings.drafters} == {"model"}:
            self._note_once(
                "Nothing is drafted, as --drafters names only the draft model, and there is none."
            )
        if settings.strategy == "auto" and settings.draft_p_min and not draft:
            self._note_once("Under auto, --draft-p-min limits only a draft model, and none is in use.")
        sampled_chains = settings.accept == "rejection" and settings.temperature
        if draft and len({*settings.drafters}) > 1 and (settings.strategy == "fixed" or sampled_chains):
            self._note_once("A chain comes from one drafter alone, so the other --drafters are not used.")
        size = self.main.context_size
        if draft and draft.context_size < min(size, prompt_length + (settings.max_tokens or size)):
            self._note_once(
                f"The draft model's context holds {draft.context_size:,} tokens, so it will stop there."
            )

    def _note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._reporter.note(text)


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
