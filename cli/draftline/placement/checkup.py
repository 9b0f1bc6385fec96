"""`draftline check`: will this pair work here? It applies a real run's rules, and fetches no weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from draftline.backend.devices import Device
from draftline.backend.kernels.build import FORMATS
from draftline.backend.threads import default_threads
from draftline.errors import DraftlineError
from draftline.models import disk
from draftline.models.adapters import check_adapter
from draftline.models.header import Header
from draftline.placement import kernel_choice, memory, notes
from draftline.placement.loading import Loader
from draftline.placement.pair import Pair, find_pair, pair_notes
from draftline.placement.placing import Placement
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

    def fail(self, name: str, error: DraftlineError) -> None:
        self.findings.append(Finding(name, "failed", str(error)))
        self.exit_status = max(self.exit_status, error.exit_status)

    def add(self, name: str, check: Callable[[], _Result]) -> None:
        try:
            reason, warnings = check()
        except DraftlineError as error:
            self.fail(name, error)
        else:
            self.findings.append(
                Finding(name, "warning" if warnings else "ok", " ".join([reason, *warnings]))
            )


def check_pair(settings: Settings, reporter: Reporter) -> Checkup:
    found = find_pair(settings, reporter, with_draft=True)
    pair = found.pair(reporter)
    loader, checkup = Loader(settings, reporter), Checkup()

    def room() -> _Result:
        needed = disk.check_room(need for source in found.sources for need in source.needs(reporter))
        return f"There is room to fetch {size(needed)}." if needed else "Nothing is left to fetch.", []

    def can_load() -> bool:
        return not checkup.exit_status and not found.sources[0].needs(reporter)

    checkup.add("vocabulary", lambda: _vocabulary(pair))
    if settings.lora:
        checkup.add("adapters", lambda: _adapters(pair, settings))
    checkup.add("rollback", lambda: _rollback(pair))
    try:
        placements = loader.placer.placements(pair)
    except DraftlineError as error:  # The other checks depend on where the layers go.
        checkup.fail("device", error)
        return checkup
    checkup.add("memory", lambda: _memory(placements))
    checkup.add("disk", room)
    checkup.add("device", lambda: _device(placements, settings, loader.placer.devices))
    checkup.add("threads", lambda: _threads(settings, loader))
    checkup.add("kernels", lambda: _kernels(placements, settings, loader))
    checkup.add("repeatable", lambda: _repeatable(placements[0], settings, loader, may_load=can_load()))
    return checkup


def _members(pair: Pair) -> dict[str, Header]:
    return {"main": pair.main} | ({"draft": pair.draft} if pair.draft and not pair.head else {})


def _vocabulary(pair: Pair) -> _Result:
    warnings = pair_notes(pair)
    if pair.draft is None:
        return f"{pair.main.path.name} has no draft model, so drafts will come from repeated text.", []
    if pair.head:
        where = f"inside {pair.main.path.name}" if pair.draft.part else pair.draft.path.name
        return f"The {pair.head} head {where} fits the main model's hidden states and tokens.", warnings
    if pair.draft.part:
        return f"{pair.main.path.name} will draft for itself, without some of its layers.", warnings
    draft, main = (
        f"{header.path.name} ({len(header.array('tokenizer.ggml.tokens')):,} tokens)"
        for header in (pair.draft, pair.main)
    )
    return f"{draft} can draft for {main}.", warnings


def _rollback(pair: Pair) -> _Result:
    recurrent = [role for role, header in _members(pair).items() if header.is_recurrent]
    if not recurrent:
        return "A rejected draft is simply dropped from the cache, so drafts can be trees.", []
    return "Rejected drafts are undone through snapshots or copies of the state.", [
        f"The {role} model is recurrent or hybrid, so it reads only chains, and may read some tokens twice."
        for role in recurrent
    ]


def _adapters(pair: Pair, settings: Settings) -> _Result:
    for adapter in settings.lora:
        check_adapter(adapter, pair.main)
    return f"Made for {pair.main.architecture}: {', '.join(path.name for path in settings.lora)}.", []


def _role(one: Placement) -> str:
    return "main" if one.is_main else "draft"


def _memory(placements: Sequence[Placement]) -> _Result:
    parts = [
        f"{_role(one)}: {size(one.host_weights)} of weights and {size(one.host_cache)} of cache"
        + (" in main memory" if one.offload else "")
        for one in placements
    ]
    there = size(memory.total())
    reason = f"At a context of {placements[0].context:,}, {'; '.join(parts)}. There is {there}."
    return reason, notes.on_memory(placements)


def _device(placements: Sequence[Placement], settings: Settings, devices: Sequence[Device]) -> _Result:
    warnings = notes.on_devices(placements, settings, devices)
    if not devices:
        return "The CPU, as this build of llama.cpp sees no GPU.", warnings
    needs = notes.device_needs(placements)
    each = [
        f"Of {one.label}, {size(needs[one])} will be used; {size(one.free)} of {size(one.total)} is free."
        for one in devices
    ]
    return " ".join([*map(notes.whereabouts, placements), *each]), warnings


def _threads(settings: Settings, loader: Loader) -> _Result:
    cores = f"one for each core that can be used would be {default_threads()}"
    reason = (
        f"{loader.threads}, as set; {cores}."
        if settings.threads
        else f"{loader.threads}, one for each core that can be used, and fewer while that is faster."
    )
    return reason, loader.thread_notes()


def _kernels(placements: Sequence[Placement], settings: Settings, loader: Loader) -> _Result:
    reasons: list[str] = []
    warnings: list[str] = []
    for one in placements:
        if one.header.part == "self":
            loader.check_self_drafting(placements[0])
        if one.header.part:
            continue
        chosen, cause = loader.choose_kernels(one)
        role, share = _role(one), kernel_choice.covered_share(one.header)
        if chosen and one.offload:
            reasons.append(f"What the {role} model has on the CPU runs on draftline's.")
        elif chosen:
            reasons.append(f"The {role} model runs on draftline's, which cover {share:.0%} of its weights.")
        else:
            (reasons if not one.computes_on_cpu or settings.kernels == "off" else warnings).append(
                f"The {role} model runs on llama.cpp's, as {cause}."
            )
    return " ".join(reasons), warnings


def _repeatable(main: Placement, settings: Settings, loader: Loader, *, may_load: bool) -> _Result:
    """Predicts a reply's `repeatable` field."""
    chosen, _ = loader.choose_kernels(main)
    can_differ = "The text can differ with drafts or with what is cached"
    if settings.accept != "exact":
        return f"{can_differ}, because of --accept {settings.accept}.", []
    if main.offload or not chosen:
        return f"{can_differ}: on llama.cpp's own kernels, a near-tie between two tokens can flip.", []
    if may_load:
        left = loader.node_left(main, chosen)
    elif uncovered := sorted(kernel_choice.pass_bytes(main.header).keys() - {*FORMATS}):
        left = f"the weights in {' and '.join(uncovered)}"
    elif {main.layout.key_type, main.layout.value_type} != {"f16"}:
        left = "attention with a cache that is not in f16"
    else:
        return (
            "The kernels cover its weights. The rest is checked once it is on disk and can run.",
            [],
        )
    if left:
        return f"{can_differ}.", [f"llama.cpp runs {left}, whose bits can depend on the width of a pass."]
    return "The kernels take every node that matters, so drafts and caches cannot change the text.", []
