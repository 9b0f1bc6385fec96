"""Will this pair work here? It is judged by the rules that a run applies, and fetches no weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from draftline.backend import library
from draftline.backend.threads import default_threads
from draftline.errors import DraftlineError
from draftline.kernels import choice
from draftline.kernels.build import FORMATS
from draftline.models import disk
from draftline.models.header import Header
from draftline.placement import memory
from draftline.placement.loading import Loader
from draftline.placement.pair import Pair, find_pair, pair_notes
from draftline.reporting import Reporter
from draftline.settings.schema import Settings
from draftline.text.sizes import size

Status = Literal["ok", "warning", "failed"]
_Result = tuple[str, list[str]]
"""The reason, and any warnings."""


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    reason: str


@dataclass
class Checkup:
    findings: list[Finding] = field(default_factory=list)
    exit_status: int = 0

    @property
    def verdict(self) -> str:
        failed, warned = (
            [one.name for one in self.findings if one.status == status] for status in ("failed", "warning")
        )
        if failed:
            return f"This will not work here: see {' and '.join(failed)}."
        return f"This will work here, but see {' and '.join(warned)}." if warned else "This will work here."

    def add(self, name: str, check: Callable[[], _Result]) -> None:
        try:
            reason, warnings = check()
        except DraftlineError as error:
            self.findings.append(Finding(name, "failed", str(error)))
            self.exit_status = max(self.exit_status, error.exit_status)
        else:
            self.findings.append(
                Finding(name, "warning" if warnings else "ok", " ".join([reason, *warnings]))
            )


def check_pair(settings: Settings, reporter: Reporter) -> Checkup:
    found = find_pair(settings, reporter, with_draft=True)
    pair = Pair(*(source.header(reporter) for source in found))
    loader, checkup = Loader(settings, reporter), Checkup()

    def room() -> _Result:
        needed = disk.check_room(need for source in found for need in source.needs(reporter))
        return f"There is room to fetch {size(needed)}." if needed else "Nothing is left to fetch.", []

    def can_load() -> bool:
        return not checkup.exit_status and not found[0].needs(reporter)

    checkup.add("vocabulary", lambda: _vocabulary(pair))
    checkup.add("rollback", lambda: _rollback(pair))
    checkup.add("memory", lambda: _memory(pair, loader))
    checkup.add("disk", room)
    checkup.add("device", lambda: _device(pair, loader))
    checkup.add("threads", lambda: _threads(settings, loader))
    checkup.add("kernels", lambda: _kernels(pair, settings, loader))
    checkup.add("repeatable", lambda: _repeatable(pair, settings, loader, may_load=can_load()))
    return checkup


def _members(pair: Pair) -> dict[str, Header]:
    return {"main": pair.main} | ({"draft": pair.draft} if pair.draft else {})


def _vocabulary(pair: Pair) -> _Result:
    notes = pair_notes(pair)
    if pair.draft is None:
        return f"{pair.main.path.name} has no draft model, so drafts will come from repeated text.", []
    draft, main = (
        f"{header.path.name} ({len(header.array('tokenizer.ggml.tokens')):,} tokens)"
        for header in (pair.draft, pair.main)
    )
    return f"{draft} can draft for {main}.", notes


def _rollback(pair: Pair) -> _Result:
    recurrent = [role for role, header in _members(pair).items() if header.is_recurrent]
    if not recurrent:
        return "A rejected draft is simply dropped from the cache, so drafts can be trees.", []
    return "Rejected drafts are undone through checkpoints.", [
        f"The {role} model is recurrent or hybrid, so it reads only chains, and some tokens twice."
        for role in recurrent
    ]


def _memory(pair: Pair, loader: Loader) -> _Result:
    placements = loader.placements(pair)
    parts = [
        f"{role}: {size(one.header.weight_bytes)} of weights and "
        f"{size(one.cache_bytes)} of cache"
        + (" on the GPU, whose memory is not checked" if one.gpu_layers else "")
        for role, one in zip(_members(pair), placements, strict=True)
    ]
    there = size(memory.total())
    reason = f"At a context of {placements[0].context:,}, {'; '.join(parts)}. There is {there}."
    return reason, loader.memory_notes(pair)


def _device(pair: Pair, loader: Loader) -> _Result:
    if not library.has_gpu():
        return "The CPU, as this build of llama.cpp sees no GPU.", loader.device_notes()
    layers = ["all" if one.gpu_layers < 0 else str(one.gpu_layers) for one in loader.placements(pair)]
    return f"Layers on the GPU: {', '.join(map(' '.join, zip(_members(pair), layers, strict=True)))}.", []


def _threads(settings: Settings, loader: Loader) -> _Result:
    cores = f"one for each core that can be used would be {default_threads()}"
    reason = (
        f"{loader.threads}, as set; {cores}."
        if settings.threads
        else f"{loader.threads}, one for each core that can be used, and fewer while that is faster."
    )
    return reason, loader.thread_notes()


def _kernels(pair: Pair, settings: Settings, loader: Loader) -> _Result:
    reasons: list[str] = []
    warnings: list[str] = []
    for role, one in zip(_members(pair), loader.placements(pair), strict=True):
        chosen, cause = loader.choose_kernels(one)
        share = choice.covered_share(one.header)
        if chosen:
            reasons.append(f"The {role} model runs on draftline's, which cover {share:.0%} of its weights.")
        else:
            (reasons if one.gpu_layers or settings.kernels == "off" else warnings).append(
                f"The {role} model runs on llama.cpp's, as {cause}."
            )
    return " ".join(reasons), warnings


def _repeatable(pair: Pair, settings: Settings, loader: Loader, *, may_load: bool) -> _Result:
    """The same verdict as a reply's `repeatable`."""
    main = loader.placements(pair)[0]
    chosen, _ = loader.choose_kernels(main)
    can_differ = "The text can differ with drafts or with what is cached"
    if settings.accept != "exact":
        return f"{can_differ}, because of --accept {settings.accept}.", []
    if not chosen:
        return f"{can_differ}: on llama.cpp's own kernels, a near-tie between two tokens can flip.", []
    if may_load:
        left = loader.node_left(main, chosen)
    elif uncovered := sorted(choice.pass_bytes(pair.main).keys() - {*FORMATS}):
        left = f"the weights in {' and '.join(uncovered)}"
    else:
        return (
            "The kernels cover its weights. The rest is checked once it is on disk and can run.",
            [],
        )
    if left:
        return f"{can_differ}.", [f"llama.cpp runs {left}, whose bits can depend on the width of a pass."]
    return "The kernels take every node that matters, so drafts and caches cannot change the text.", []
