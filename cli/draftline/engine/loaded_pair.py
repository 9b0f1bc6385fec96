"""Loads the main and the draft model, and joins them to their caches, the planner and the scheduler."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from draftline.backend.context import Context
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.scheduler import Scheduler
from draftline.drafting.cost_model import GENTLE, STEEP
from draftline.drafting.planner import Planner
from draftline.engine.loop import EngineLoop
from draftline.engine.model_drafter import model_drafter
from draftline.engine.notes import Notes
from draftline.engine.prompt_cache import PromptCache
from draftline.errors import WITHOUT_DRAFT, DraftlineError
from draftline.models.sampling_defaults import sampling_defaults
from draftline.placement.loading import Loader
from draftline.placement.pair import Pair, fetch_pair, may_drop_draft
from draftline.placement.priors import priors_for
from draftline.settings.schema import MAX_CONTEXT, Settings


class LoadedPair:
    """`batch_size` is how many requests to have room for in the caches, if `--parallel` does not say."""

    def __init__(self, settings: Settings, notes: Notes, batch_size: int) -> None:
        self._settings, self._notes = settings, notes
        self._contexts: list[Context] = []
        self._draft_sought, self._seeking_draft = settings.drafts_with("model"), threading.Lock()
        self.prompt_cache = PromptCache(settings.prompt_cache_size * 1e9 if settings.prompt_cache else 0)
        with ExitStack() as undo:
            self._resources = undo
            guard = self._surviving_the_draft
            pair = fetch_pair(settings, notes.reporter, with_draft=self._draft_sought, draft_guard=guard)
            self._loader = Loader(settings, notes.reporter, batch_size)
            undo.callback(self._loader.placer.leave_workers)
            self.main = main = self._loader.main(pair)
            self.model_name = re.sub(r"-\d{5}-of-\d{5}$", "", pair.main.path.stem)
            self.sampling_defaults = sampling_defaults(pair.main)
            self.has_full_context = main.context_size >= (pair.main.number("context_length") or MAX_CONTEXT)
            slope = GENTLE if main.weights.uses_kernels or main.weights.offload else STEEP
            self.planner = Planner(main, time.perf_counter, slope, notes.deferred.append)
            self.scheduler = Scheduler(
                self._cache_of(main), self.planner, time.perf_counter, settings.parallel
            )
            self.loop = EngineLoop(self.scheduler, self._loader.abort.set)
            with guard():
                self._load_drafters(pair)
            if pair.draft and not self.planner.sources:  # The draft was dropped.
                self._load_drafters(Pair(pair.main))
            self._resources = undo.pop_all()

    def ready_drafters(self, settings: Settings, prompt_length: int) -> None:
        """Loads the draft model if this request is the first to need it.

        It also tells the user, once, about anything that will keep a drafter from working.
        """
        if settings.drafts_with("model") and settings.draft:
            with self._seeking_draft:
                if not self._draft_sought:
                    self._load_draft_late(settings)
        if settings.strategy == "off":
            return
        draft = self._contexts[1] if settings.drafts_with("model") and self.planner.sources else None
        if not draft and {*settings.drafters} == {"model"}:
            self._notes.once(
                "Nothing is drafted, as --drafters names only the draft model, and there is none."
            )
        if settings.strategy == "auto" and settings.draft_p_min and not draft:
            self._notes.once("Under auto, --draft-p-min limits only a draft model, and none is in use.")
        sampled_chains = settings.accept == "rejection" and settings.temperature
        if draft and len({*settings.drafters}) > 1 and (settings.strategy == "fixed" or sampled_chains):
            self._notes.once("A chain comes from one drafter alone, so the other --drafters are not used.")
        size = self.main.context_size
        if draft and draft.context_size < min(size, prompt_length + (settings.max_tokens or size)):
            self._notes.once(
                f"The draft model's context holds {draft.context_size:,} tokens, so it will stop there."
            )

    def reset(self) -> None:
        def forget() -> None:
            self.scheduler.drop_cancelled()
            self.scheduler.cache.forget()
            self.planner.forget()
            self.prompt_cache.is_read = False

        self.loop.call(forget)

    def close(self) -> None:
        """Frees the models. It first waits for any prompt that is being stored, unless Ctrl-C interrupts."""
        self._loader.placer.leave_workers()  # Otherwise closing could hang on a worker that is silent.
        try:
            self.loop.close()
        finally:
            self.prompt_cache.is_written = False
            self.loop.close()
            self._resources.close()

    @contextmanager
    def _surviving_the_draft(self) -> Iterator[None]:
        """Turns a failure into a note, if draftline chose the draft."""
        try:
            yield
        except DraftlineError as error:
            if not may_drop_draft(self._settings):
                raise
            self._notes.once(f"{WITHOUT_DRAFT} {error}")

    def _cache_of(self, context: Context) -> KvCache:
        self._resources.callback(context.weights.close)
        self._contexts.append(context)
        return KvCache(context, self.prompt_cache.store_for(context))

    def _load_drafters(self, pair: Pair) -> None:
        caches: list[KvCache] = []

        def load() -> None:
            caches.append(self._cache_of(self._loader.draft(pair, self.main)))

        if pair.draft and pair.draft.part and self.scheduler.jobs:
            self.loop.call(load)  # This draft uses the main model's weights, so load it between passes.
        elif pair.draft:
            load()
        priors = priors_for(pair, self._loader)

        def start() -> None:
            for cache in caches:
                source = model_drafter(pair, self.scheduler.cache, cache)
                self.planner.sources[source.name] = source
            self.planner.start_from(priors)

        self.loop.call(start)

    def _load_draft_late(self, settings: Settings) -> None:
        try:
            pair = fetch_pair(settings, self._notes.reporter, with_draft=True)
            self._load_drafters(pair)
        except DraftlineError as error:
            self._notes.once(f"{WITHOUT_DRAFT} {error}")
        self._draft_sought = True
