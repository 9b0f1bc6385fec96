"""A loaded pair with its scheduler: all that is behind an `Engine`. Only one thread at a time may call it."""

import time
from contextlib import ExitStack

from draftline.answer import Answer, ModelFacts
from draftline.backend.context import Context
from draftline.backend.library import AbortFlag
from draftline.costly_drafter import costly_drafter
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.scheduler import Scheduler
from draftline.drafting.costs import GENTLE, STEEP
from draftline.drafting.drafters.prediction import Prediction
from draftline.drafting.planner import Planner
from draftline.models.sampling_defaults import sampling_defaults
from draftline.pass_thread import PassThread
from draftline.placement.knowledge import PairMemory
from draftline.placement.loading import Loader
from draftline.placement.pair import Pair, fetch_pair
from draftline.prompt_cache import PromptCache
from draftline.reply_reader import ReplyReader
from draftline.reporting import Reporter
from draftline.request import Request
from draftline.settings.schema import Settings
from draftline.text.constraints import read_grammar
from draftline.text.files import read_setting
from draftline.text.prompts import PromptEncoder, read_template
from draftline.text.reasoning import Format
from draftline.text.template import Sandbox, Thinking


class Runtime:
    """`crowd` is how many requests to have room for in the caches, if `--parallel` does not say."""

    def __init__(self, settings: Settings, reporter: Reporter, crowd: int = 1) -> None:
        self._reporter = reporter
        self._noted: set[str] = set()
        self._contexts: list[Context] = []
        self._abort = AbortFlag()
        self.memory: PairMemory | None = None
        self._draft_sought = settings.drafts_with("model")
        self.prompt_cache = PromptCache(settings.prompt_cache_size * 1e9 * settings.prompt_cache)
        # A mistake in these is found before any download.
        grammar = read_grammar(settings.grammar, settings.json_schema)
        if settings.chat_template:
            read_template(settings.chat_template)
        if settings.prediction:
            read_setting(settings.prediction, "prediction")
        with ExitStack() as undo:
            self._resources = undo
            sandbox = Sandbox()
            self._resources.callback(lambda: sandbox.close())
            pair = fetch_pair(settings, reporter, with_draft=self._draft_sought)
            self._loader = Loader(settings, reporter, crowd)
            self._resources.callback(self._loader.placer.leave_workers)
            self.sampling_defaults = sampling_defaults(pair.main)
            self.main = main = self._loader.main(pair, self._abort)
            self.vocabulary = main.weights.vocabulary
            slope = GENTLE if main.weights.uses_kernels or main.weights.offload else STEEP
            self.planner = Planner(main, time.perf_counter, slope)
            self.scheduler = Scheduler(
                self._cache_of(main), self.planner, time.perf_counter, settings.parallel
            )
            self.passes = PassThread(self.scheduler, self._abort.set)
            self._encoder = PromptEncoder(self.vocabulary, main.context_size, sandbox)
            self._reader = ReplyReader(self.vocabulary)
            if grammar:
                self._reader.grammars.start(*grammar)
            self._load_drafters(pair)
            self._resources = undo.pop_all()

    def tokenize(self, request: Request) -> list[int]:
        return self._prompt(request)[0]

    def prepare(self, request: Request) -> Answer:
        """Its job is not submitted yet."""
        for context in self._contexts:
            context.weights.check()
        (tokens, reasoning), main, vocabulary = self._prompt(request), self.main, self.vocabulary
        streamer, marked, constraint = self._reader.start(request, tokens, reasoning)
        self._ready_drafters(request.settings, len(tokens))
        facts = ModelFacts(
            main.context_size,
            vocabulary.end_tokens,
            vocabulary.piece,
            marked,
            main.weights.uses_kernels,
            lambda: main.node_left is not None,
        )
        answer = Answer(tokens, request.settings, facts, streamer, constraint)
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
        """It waits for a prompt that is being stored, unless Ctrl-C comes."""
        self._loader.placer.leave_workers()  # Or it might wait for one that has gone silent.
        try:
            self.passes.close()
        finally:
            self.prompt_cache.is_written = False
            self.passes.close()
            self._keep_knowledge()
            self._resources.close()

    def _prompt(self, request: Request) -> tuple[list[int], Format | None]:
        """Its tokens, and the format in which it lets the model reason."""
        settings = request.settings
        template = None if settings.raw else self._encoder.template(request.template)
        reasoning, think = template.reasoning if template else None, settings.think
        if not (template or settings.raw):
            self._note_once("The model has no chat template, so it continues the prompt as plain text.")
        if think is not None and not reasoning:
            self._note_once(
                "--think and --no-think change nothing here, as the chat template has no such switch."
            )
        is_effort_known = settings.reasoning_effort and template and template.knows_effort
        if settings.reasoning_effort and not is_effort_known:
            self._note_once("--reasoning-effort changes nothing here, as the chat template does not know it.")
        # With a grammar, a model thinks only if it is asked to, or if it was trained always to.
        if request.grammar and think is None and not (is_effort_known or (reasoning and reasoning.skip)):
            think = False
        thinking = Thinking(think, settings.reasoning_effort)
        tokens = self._encoder.encode(request.messages, template, raw=settings.raw, think=thinking)
        return tokens, None if think is False else reasoning

    def _cache_of(self, context: Context) -> KvCache:
        self._resources.callback(context.weights.close)
        self._contexts.append(context)
        return KvCache(context, self.prompt_cache.store_for(context))

    def _load_drafters(self, pair: Pair) -> None:
        caches: list[KvCache] = []

        def load() -> None:
            caches.append(self._cache_of(self._loader.draft(pair, self.main, self._abort)))

        if pair.draft and pair.draft.part and self.scheduler.jobs:
            self.passes.call(load)  # It works on the main model's weights, which serve one pass at a time.
        elif pair.draft:
            load()
        self.memory = PairMemory(pair, self._loader, self.main.weights)
        known = self.memory.recall()

        def start() -> None:
            for cache in caches:
                source = costly_drafter(pair, self.scheduler.cache, cache)
                self.planner.sources[source.name] = source
            self.planner.start_from(known)

        self.passes.call(start)

    def _keep_knowledge(self) -> None:
        if self.memory and self.planner.experience.main.timed:
            self.memory.keep(self.planner.experience.knowledge())

    def _ready_drafters(self, settings: Settings, prompt_length: int) -> None:
        """Loads the draft model if this is the first request for it.

        What keeps one from its work is said once.
        """
        if settings.drafts_with("model") and settings.draft and not self._draft_sought:
            pair = fetch_pair(settings, self._reporter, with_draft=True)
            self.passes.call(self._keep_knowledge)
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
            self._note_once("A chain comes from the draft model alone, so the other --drafters are not used.")
        size = self.main.context_size
        if draft and draft.context_size < min(size, prompt_length + (settings.max_tokens or size)):
            self._note_once(
                f"The draft model's context holds {draft.context_size:,} tokens, so it will stop there."
            )

    def _note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._reporter.note(text)
