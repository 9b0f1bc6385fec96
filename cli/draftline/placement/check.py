"""Says whether a pair will work here, for `draftline check`: by a real run's rules, but with no weights."""

from collections.abc import Callable
from contextlib import closing
from typing import Literal, NamedTuple

from draftline.backend.context import Context
from draftline.backend.kernels.build import FORMATS
from draftline.backend.kernels.native import Kernels
from draftline.backend.solo import Solo
from draftline.backend.threads import default_threads
from draftline.backend.weights import Weights
from draftline.drafting.drafters.draft_model import DraftModel
from draftline.drafting.planner_state import PlannerState
from draftline.errors import DraftlineError
from draftline.models import disk
from draftline.models.adapters import check_adapter
from draftline.placement import gpus, kernel_choice, memory, notes, unused_gpu
from draftline.placement.loading import Loader
from draftline.placement.pair import add_draft, find_main, pair_notes
from draftline.placement.placer import device_needs
from draftline.placement.priors import priors_for
from draftline.reporting import Reporter
from draftline.settings.schema import Settings
from draftline.text.sizes import size

_SURVEY_WIDTH = 70  # Some recurrent layers change their method beyond 64 tokens.

_Result = tuple[str, list[str]]
"""The reason, and any warnings."""


class Finding(NamedTuple):
    name: str
    status: Literal["ok", "warning", "failed"]
    reason: str


class PairCheck:
    """Making one runs every check."""

    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._settings, self._reporter = settings, reporter
        self._pair = add_draft(find_main(settings, reporter), settings, reporter)
        self._loader = Loader(settings, reporter)
        self.findings: list[Finding] = []
        self.exit_status = 0
        self._add("vocabulary", self._vocabulary)
        if settings.lora:
            self._add("adapters", self._adapters)
        self._add("rollback", self._rollback)
        try:
            self._placements = self._loader.placer.placements(self._pair)
        except DraftlineError as error:  # The other checks depend on where the layers go.
            self._fail("device", error)
            return
        self._add("memory", self._memory)
        self._add("disk", self._disk)
        self._add("device", self._device)
        self._add("threads", self._threads)
        self._add("kernels", self._kernels)
        if self._pair.draft:
            self._add("drafting", self._drafting)
        self._add("repeatable", self._repeatable)

    @property
    def verdict(self) -> str:
        if failed := [one.name for one in self.findings if one.status == "failed"]:
            return f"This will not work here: see {' and '.join(failed)}."
        warned = [one.name for one in self.findings if one.status == "warning"]
        return f"This will work here, but see {' and '.join(warned)}." if warned else "This will work here."

    def _add(self, name: str, check: Callable[[], _Result]) -> None:
        try:
            reason, warnings = check()
        except DraftlineError as error:
            self._fail(name, error)
            return
        self.findings.append(Finding(name, "warning" if warnings else "ok", " ".join([reason, *warnings])))

    def _fail(self, name: str, error: DraftlineError) -> None:
        self.findings.append(Finding(name, "failed", str(error)))
        self.exit_status = max(self.exit_status, error.exit_status)

    def _vocabulary(self) -> _Result:
        main, draft, warnings = self._pair.main, self._pair.draft, pair_notes(self._pair)
        if draft is None:
            return f"{main.path.name} has no draft model, so drafts will come from repeated text.", []
        if head := self._pair.head:
            where = f"inside {main.path.name}" if draft.part else draft.path.name
            return f"The {head} head {where} fits the main model's hidden states and tokens.", warnings
        if draft.part:
            return f"{main.path.name} will draft for itself, without some of its layers.", warnings
        both = (f"{one.path.name} ({len(one.tokens):,} tokens)" for one in (draft, main))
        return f"{' can draft for '.join(both)}.", warnings

    def _adapters(self) -> _Result:
        main, adapters = self._pair.main, self._settings.lora
        for adapter in adapters:
            check_adapter(adapter, main)
        return f"Made for {main.architecture}: {', '.join(path.name for path in adapters)}.", []

    def _rollback(self) -> _Result:
        models = {"main": self._pair.main, "draft": None if self._pair.head else self._pair.draft}
        limits = "is recurrent or hybrid, so it reads only chains, and may read some tokens twice"
        warnings = [f"The {role} model {limits}." for role, one in models.items() if one and one.is_recurrent]
        if warnings:
            return "Rejected drafts are undone through snapshots or copies of the state.", warnings
        return "A rejected draft is simply dropped from the cache, so drafts can be trees.", []

    def _memory(self) -> _Result:
        parts = "; ".join(
            f"{one.role}: {size(one.host_weights)} of weights and {size(one.host_cache)} of cache"
            + (" in main memory" if one.offload else "")
            + (", and a packed copy of those weights" if self._loader.second_copy(one, self._pair) else "")
            for one in self._placements
        )
        reason = f"At a context of {self._placements[0].context:,}, {parts}. There is {size(memory.total())}."
        return reason, notes.on_memory(self._placements)

    def _disk(self) -> _Result:
        needed = disk.check_room(need for source in self._pair.files for need in source.needs(self._reporter))
        return f"There is room to fetch {size(needed)}." if needed else "Nothing is left to fetch.", []

    def _device(self) -> _Result:
        devices, needs = self._loader.placer.devices, device_needs(self._placements)
        warnings = notes.on_devices(self._placements, self._settings, devices)
        if not devices:
            if not (gpu := gpus.best()):
                return "The CPU, as no GPU was found.", warnings
            why = unused_gpu.explain(gpu)
            return (f"The CPU. {why}", []) if gpu.is_weak and not warnings else ("The CPU.", [why])
        each = [
            f"Of {one.label}, {size(needs[one])} will be used; {size(one.free)} of {size(one.total)} is free."
            for one in devices
        ]
        return " ".join([*map(notes.whereabouts, self._placements), *each]), warnings

    def _threads(self) -> _Result:
        threads, warnings = self._loader.threads, self._loader.thread_notes()
        usual = "one for each core that can be used"
        if self._settings.threads:
            return f"{threads}, as set; {usual} would be {default_threads()}.", warnings
        return f"{threads}, {usual}, and fewer while that is faster.", warnings

    def _kernels(self) -> _Result:
        reasons: list[str] = []
        warnings: list[str] = []
        for one in self._placements:
            if one.header.part == "self":
                self._loader.check_self_drafting(self._placements[0])
            if one.header.part:
                continue
            chosen, cause = self._loader.choose_kernels(one)
            model, share = f"{one.role} model", kernel_choice.covered_share(one.header)
            if chosen and one.offload:
                reasons.append(f"What the {model} has on the CPU runs on draftline's.")
            elif chosen:
                reasons.append(f"The {model} runs on draftline's, which cover {share:.0%} of its weights.")
            else:
                is_as_asked = not one.computes_on_cpu or self._settings.kernels == "off"
                (reasons if is_as_asked else warnings).append(f"The {model} runs on llama.cpp's, as {cause}.")
        return " ".join(reasons), warnings

    def _drafting(self) -> _Result:
        """Says whether `auto` will start with the draft model, from the same priors."""
        priors = priors_for(self._pair, self._loader)
        if not priors.main_shape:
            return "There are no timings to go by, so auto will try the draft model and time it.", []
        state = PlannerState(priors, [DraftModel.name])
        stats = state.drafters[DraftModel.name]
        passes = [state.main.of(width) for width in range(1, state.main.widest + 1)]
        expected = f"Expected of the draft model: {stats.figures(state.main)}."
        if not stats.best_chain(passes, state.trust)[0]:
            return expected, [
                "That loses time, so auto will leave it unused: choose a smaller --draft, or none."
            ]
        return f"{expected} That would write {stats.best_chain(passes, 1)[1]:.1f} times as fast.", []

    def _repeatable(self) -> _Result:
        """Predicts a reply's `repeatable` field."""
        chosen, _ = self._loader.choose_kernels(main := self._placements[0])
        can_differ = "The text can differ with drafts or with what is cached"
        if self._settings.accept != "exact":
            return f"{can_differ}, because of --accept {self._settings.accept}.", []
        if main.offload or not chosen:
            return f"{can_differ}: on llama.cpp's own kernels, a near-tie between two tokens can flip.", []
        if not self.exit_status and not self._pair.files[0].needs(self._reporter):
            left = self._node_left(chosen)
        elif uncovered := sorted(kernel_choice.pass_bytes(main.header).keys() - {*FORMATS}):
            left = f"the weights in {' and '.join(uncovered)}"
        elif {main.layout.key_type, main.layout.value_type} != {"f16"}:
            left = "attention with a cache that is not in f16"
        else:
            return "The kernels cover its weights. The rest is checked once it is on disk and can run.", []
        if left:
            return f"{can_differ}.", [f"llama.cpp runs {left}, whose bits can depend on the width of a pass."]
        return "The kernels take every node that matters, so drafts and caches cannot change the text.", []

    def _node_left(self, chosen: Kernels) -> str | None:
        """Returns `Context.node_left` for the main model's real graph. Its file must be on disk."""
        weights = Weights(self._pair.main.path, kernels=chosen, repack=False, adapters=self._settings.lora)
        with closing(weights):
            layout = self._placements[0].layout._replace(cells=0)
            model = Solo(Context(weights, context_size=256, threads=1, layout=layout))
            model.context.survey()
            for width in (1, _SURVEY_WIDTH):
                model.truncate(0)
                model.extend([0] * width, 0, 1)
            return model.context.node_left
