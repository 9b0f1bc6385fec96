"""Makes the report of `bench --report`, from which we learn about machines that we do not have."""

import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from draftline.bench import pass_costs, random_weights
from draftline.bench.machine import Build, Machine, Model, model_of, this_build, this_machine
from draftline.bench.text_check import TextCheck, check_text
from draftline.engine.engine import Engine
from draftline.errors import RunError, brief
from draftline.placement import kernel_choice
from draftline.placement.loading import Loader
from draftline.placement.pair import fetch_pair
from draftline.reporting import Reporter
from draftline.settings.schema import OPTIONS, Settings
from draftline.storage import folders

OPTIONS_USED = frozenset(
    {name for name, option in OPTIONS.items() if option.panel in ("Models", "Machine")} | {"json", "verbose"}
) - {"rpc", "rpc_timeout", "ctx_size", "ctx_size_draft", "parallel", "prompt_cache", "keep_alive"}
_CONTEXT = 512


@dataclass(frozen=True)
class MachineReport:
    """The fields are those of the JSON file."""

    machine: Machine
    build: Build
    weights: str
    main: Model
    draft: Model | None
    text: TextCheck
    costs: pass_costs.Costs
    kernels_gain: dict[int, float]
    """For each width, how many times as fast as llama.cpp's own our kernels run a small stand-in model."""
    predictions: list[pass_costs.Prediction]
    seconds: float
    report_version: int = 1


def make(given: Settings, reporter: Reporter, *, has_model: bool) -> MachineReport:
    """Without a model of the user's, it writes random ones into the cache folder for as long as it runs."""
    began = time.monotonic()
    settings = replace(given, **{name: getattr(Settings(), name) for name in OPTIONS.keys() - OPTIONS_USED})
    settings = replace(settings, ctx_size=_CONTEXT, prompt_cache=False, is_draft_required=True)
    facts = this_machine(), this_build(settings.instruction_set, reporter)
    with ExitStack() as cleanup:
        weights = "the user's"
        if not has_model:
            settings, weights = _with_random_weights(settings, reporter, cleanup)
        pair = fetch_pair(settings, reporter, with_draft=True)
        loader = Loader(settings, reporter)
        main, *drafts = loader.placer.placements(pair)
        gain = {}
        if kernels := loader.choose_kernels(main)[0]:
            sizes = kernel_choice.pass_bytes(main.header)
            ours, stock = kernel_choice.estimated_seconds(sizes, kernels, loader.threads, reporter)
            gain = {width: stock[width] / ours[width] for width in ours}
        with Engine.from_settings(settings, reporter) as engine:
            text = check_text(engine, reporter, has_draft=bool(drafts))
        costs = pass_costs.measure(replace(settings, kernels="on" if kernels else "off"), pair, reporter)
    models = model_of(main), model_of(drafts[0]) if drafts else None
    predictions = pass_costs.predict(costs.by_width, text.draft_step or 0)
    return MachineReport(*facts, weights, *models, text, costs, gain, predictions, time.monotonic() - began)


def _with_random_weights(settings: Settings, reporter: Reporter, cleanup: ExitStack) -> tuple[Settings, str]:
    cache = folders.cache("")  # The folder for temporary files may be in memory.
    try:
        cache.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="report-", dir=cache))
        # This deletes the folder when its input ends, and so even if a driver crashes us or we are killed.
        sweeper = ["/bin/sh", "-c", 'read nothing; command -p rm -rf "$0"', str(folder)]
        cleanup.enter_context(subprocess.Popen(sweeper, stdin=subprocess.PIPE, start_new_session=True))
        main, draft, cut = random_weights.write_article_pair(
            folder, reporter, on_gpu=settings.gpu_layers != 0
        )
    except OSError as error:
        raise RunError(
            f"The random weights cannot be written in {cache} ({brief(error)}): "
            "set XDG_CACHE_HOME to another folder, or name a model with --model."
        ) from error
    share = f", with 1/{cut} of their layers and vocabulary" if cut > 1 else ""
    weights = f"random, in the shapes of Llama 3.1 8B and Llama 3.2 1B{share}"
    return replace(settings, model=str(main), draft=str(draft), lora=()), weights
