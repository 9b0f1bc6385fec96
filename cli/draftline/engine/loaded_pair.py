"""Loads the main and the draft model, and joins them to their caches, the planner and the scheduler."""

import re
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from draftline.backend.context import Context
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.scheduler import Scheduler
from draftline.drafting.cost_model import GENTLE, STEEP
from draftline.drafting.planner import Planner
from draftline.engine.loop import EngineLoop
from draftline.engine.model_drafter import model_drafter
from draftline.engine.notes import Notes
from draftline.engine.output_parser import OutputParsers
from draftline.engine.prompt_cache import PromptCache
from draftline.errors import WITHOUT_DRAFT, DraftlineError
from draftline.models.sampling_defaults import sampling_defaults
from draftline.placement.loading import Loader
from draftline.placement.pair import Pair, dropped_draft, fetch_pair
from draftline.placement.placer import device_needs
from draftline.placement.priors import priors_for
from draftline.reporting import Reporter
from draftline.settings.schema import MAX_CONTEXT, Settings
from draftline.storage import sockets
from draftline.text.template import Sandbox


class _Recorder(Notes):
    """Tells whoever is loading a model, and keeps the notes for the pair's later users."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__(reporter)
        self.kept: list[str] = []

    def note(self, text: str) -> None:
        self.kept.append(text)
        super().note(text)

    def turn_to(self, reporter: Reporter) -> None:
        self._reporter = reporter


class LoadedPair:
    """`batch_size` is how many requests to have room for in the caches, if `--parallel` does not say.

    While memory is short, `make_room` is called to unload an idle model. It returns False if there is none.
    `promised` returns the memory that the process's other pairs have yet to take.
    """

    def __init__(
        self,
        settings: Settings,
        pair: Pair,
        reporter: Reporter,
        batch_size: int,
        make_room: Callable[[], bool] = sockets.release_idle,
        promised: Callable[[], int] = int,
    ) -> None:
        self._recorder = _Recorder(reporter)
        self.notes = self._recorder.kept
        self._contexts: list[Context] = []
        self._draft_sought, self._seeking_draft = settings.drafts_with("model"), threading.Lock()
        self.prompt_cache = PromptCache(settings.prompt_cache_size * 1e9 if settings.prompt_cache else 0)
        with ExitStack() as undo:
            self._resources = undo
            self.sandbox = undo.enter_context(closing(Sandbox()))
            self._loader = Loader(settings, self._recorder, batch_size, promised())
            while self._loader.lacks_room(pair) and make_room():
                self._loader = Loader(settings, self._recorder, batch_size, promised())
            undo.callback(self._loader.placer.leave_workers)
            self.main = main = self._loader.main(pair)
            placements = self._loader.placer.placements(pair)
            self.host_bytes = sum(
                one.host_weights + one.host_cache + self._loader.second_copy(one, pair) for one in placements
            )
            """The main memory that it takes once it has run, and its caches are full."""
            self.device_bytes = device_needs(placements).total()
            self.is_streamed = self._loader.streaming(placements[0], pair) is not None
            self.model_name = re.sub(r"-\d{5}-of-\d{5}$", "", pair.main.path.stem)
            self.sampling_defaults = sampling_defaults(pair.main)
            self.has_full_context = main.context_size >= (pair.main.number("context_length") or MAX_CONTEXT)
            slope = GENTLE if main.weights.uses_kernels or main.weights.offload else STEEP
            self.planner = Planner(main, time.perf_counter, slope, self.notes.append, main.while_waiting)
            self.planner.draft_failure = pair.draft_failure
            self.scheduler = Scheduler(
                self._cache_of(main), self.planner, time.perf_counter, settings.parallel
            )
            self.loop = EngineLoop(self.scheduler, self._loader.abort.set)
            try:
                self._load_drafters(pair)
            except DraftlineError as error:
                self.planner.draft_failure = dropped_draft(error, settings, self._recorder)
                self._load_drafters(Pair(pair.main))
            self.parsers = OutputParsers(main.weights.vocabulary)
            self._resources = undo.pop_all()

    def ready_drafters(self, settings: Settings, prompt_length: int, notes: Notes) -> None:
        """Loads the draft model if this request is the first to need it.

        It also tells the user, once, about anything that will keep a drafter from working.
        """
        if settings.drafts_with("model") and settings.draft:
            with self._seeking_draft:
                if not self._draft_sought:
                    self._load_draft_late(settings, notes)
        if settings.strategy == "off":
            return
        draft = self._contexts[1] if settings.drafts_with("model") and self.planner.sources else None
        if not draft and {*settings.drafters} == {"model"}:
            notes.note("Nothing is drafted, as --drafters names only the draft model, and there is none.")
        if settings.strategy == "auto" and settings.draft_p_min and not draft:
            notes.note("Under auto, --draft-p-min limits only a draft model, and none is in use.")
        sampled_chains = settings.accept == "rejection" and settings.temperature
        if draft and len({*settings.drafters}) > 1 and (settings.strategy == "fixed" or sampled_chains):
            notes.note("A chain comes from one drafter alone, so the other --drafters are not used.")
        size = self.main.context_size
        if draft and draft.context_size < min(size, prompt_length + (settings.max_tokens or size)):
            notes.note(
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

    def _load_draft_late(self, settings: Settings, notes: Notes) -> None:
        self._recorder.turn_to(notes)
        try:
            self._load_drafters(fetch_pair(settings, notes, with_draft=True))
        except DraftlineError as error:
            self._recorder.note(f"{WITHOUT_DRAFT} {error}")
            self.planner.draft_failure = str(error)
        self._draft_sought = True
