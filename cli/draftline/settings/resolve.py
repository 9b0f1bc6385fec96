"""Combines flags, profiles and defaults into settings: each of those overrides the ones after it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from draftline.errors import InputError
from draftline.reporting import Reporter
from draftline.settings import profiles
from draftline.settings.schema import COMMAND_ONLY, MODEL_DEFAULTS, OPTIONS, Scope, Settings, key
from draftline.settings.values import Layer, check_layer
from draftline.storage import folders

DEFAULT_PROFILE = "smollm2"

_USUAL_KEEP_ALIVE = 300.0
_DRAFT_SHAPE = {"draft_max", "draft_min", "draft_p_min"}


def default_profile() -> str:
    return os.environ.get("DRAFTLINE_PROFILE") or DEFAULT_PROFILE


def seconds_to_keep(settings: Settings, flags: Mapping[str, object]) -> float:
    """Returns --keep-alive. DRAFTLINE_KEEP_ALIVE overrides a profile's, so that a script can rely on it."""
    if "keep_alive" not in flags and (text := os.environ.get("DRAFTLINE_KEEP_ALIVE")):
        return float(check_layer({"keep_alive": text}, lambda _: "DRAFTLINE_KEEP_ALIVE")["keep_alive"])
    return _USUAL_KEEP_ALIVE if settings.keep_alive is None else settings.keep_alive


def check_flags(flags: Mapping[str, object]) -> Layer:
    return check_layer(flags, lambda written: f"--{key(written)}")


def resolve(
    profile: str | os.PathLike[str] | None,
    overrides: Mapping[str, object],
    stored: Layer | None = None,
    defaults: Settings | None = None,
) -> Settings:
    """The final settings for a profile and its flags. No profile means `stored`, or else the default one."""
    flags = check_flags(overrides)
    if profile is None and stored and "model" in stored:
        layers, own = [stored], []
    else:
        name = default_profile() if profile is None else os.fspath(profile)
        loaded = profiles.load(name, flags.get("encoding"))
        layers = [one.layer for one in loaded]
        own = [one.layer for one in loaded if one.path.parent != folders.bundled_profiles()]
    settings = reduce(_apply, layers, defaults or Settings())
    if profile is None and "model" in flags:
        settings = replace(settings, draft=None, is_draft_open="draft" not in flags)
    settings = _checked(_apply(settings, flags))
    if not settings.model:
        raise InputError("No main model is set: give one with --model, or as model in the profile.")
    is_named = any(layer.get("draft", "") == settings.draft for layer in (*own, flags))
    return replace(settings, is_draft_required=is_named and str(settings.draft).strip().lower() != "auto")


def origins(profile: str) -> tuple[Settings, dict[str, Path]]:
    """A profile's settings, and the file that decided each one that is not left to its default."""
    settings = Settings()
    decided: dict[str, Path] = {}
    for one in profiles.load(profile):
        before, settings = settings, _apply(settings, one.layer)
        changed = [name for name in OPTIONS if getattr(before, name) != getattr(settings, name)]
        decided |= dict.fromkeys([*one.layer, *changed], one.path)
    return _checked(settings), decided


def as_options(settings: Settings, *scopes: Scope) -> dict[str, Any]:
    """Returns settings as options. One that is left to the model's own default is None."""
    return {
        name: None if settings.is_left_to_model(name) else getattr(settings, name)
        for name, option in OPTIONS.items()
        if option.scope in scopes
    }


def engine_settings(profile: str | os.PathLike[str] | None, options: Mapping[str, object]) -> Settings:
    """Like `resolve`, but refuses options that an engine would ignore."""
    _refuse_command_options(check_flags(options))
    return resolve(profile, options)


def request_settings(settings: Settings, overrides: Mapping[str, object]) -> Settings:
    """An engine's settings with one request's own on top."""
    layer = check_flags(overrides)
    _refuse_command_options(layer)
    for name in layer:
        if OPTIONS[name].scope != "request":
            raise InputError(f"{name} cannot change for one request: give it when the Engine is made.")
    return _checked(_apply(settings, layer))


def note_no_draft(settings: Settings, reporter: Reporter) -> None:
    """Suggests `-md auto` if no draft is in use. `settings` must come from `with_draft_on_disk`."""
    if settings.is_draft_open and settings.stats and settings.drafts_with("model"):
        reporter.note("No draft model is in use. Add -md auto to look for one, which may be much faster.")


def _refuse_command_options(layer: Layer) -> None:
    if names := sorted(COMMAND_ONLY & layer.keys()):
        raise InputError(f"{names[0]} is an option of the command line only: leave it out.")


def _apply(settings: Settings, layer: Layer) -> Settings:
    # Shaping the draft asks for a chain, whatever strategy a lower level chose.
    implied: Layer = {"strategy": "fixed"} if _DRAFT_SHAPE & layer.keys() else {}
    if layer.get("accept", "lenient") != "lenient":
        implied["lenience"] = None
    if layer.get("grammar") or layer.get("json_schema"):
        implied |= {"grammar": None, "json_schema": None}
    undone = {name: getattr(Settings, name) for name in MODEL_DEFAULTS if layer.get(name, 0) is None}
    chosen = (settings.chosen | (MODEL_DEFAULTS.keys() & layer.keys())) - undone.keys()
    result = replace(settings, **(implied | layer | undone), chosen=frozenset(chosen))
    return replace(result, draft=None) if (result.draft or "").strip().lower() == "none" else result


def _checked(settings: Settings) -> Settings:
    if settings.strategy != "off" and settings.draft_min > settings.longest_draft:
        raise InputError(
            f"--draft-min {settings.draft_min} is above --draft-max {settings.longest_draft}, so no "
            "draft would ever be verified: lower the first or raise the second."
        )
    usable = {"model"} if settings.draft else set()
    usable |= {"prediction"} if settings.prediction else set()
    usable |= {"repeats"} if settings.strategy == "fixed" else {"repeats", "phrases", "copies"}
    usable |= {"grammar"} if settings.constrained and settings.strategy == "auto" else set()
    if settings.strategy != "off" and settings.drafters and usable.isdisjoint(settings.drafters):
        raise InputError(
            f"--drafters {','.join(settings.drafters)} leaves nothing to draft with, as model needs --draft, "
            "prediction needs --prediction, grammar needs a grammar, and grammar, phrases and copies need "
            "--strategy auto: add repeats, or use --strategy off."
        )
    if settings.lenience is not None and settings.accept != "lenient":
        raise InputError(
            "--lenience is only for --accept lenient, which changes the text: add that, or drop it."
        )
    for name in (
        "system",
        "think",
        "reasoning_effort",
        "reasoning_budget",
        "tools",
        "chat_template",
        "template_variables",
    ):
        if settings.raw and getattr(settings, name) not in (None, ""):
            raise InputError(
                f"--{key(name)} needs the chat template, which --raw skips: drop one of the two."
            )
    if settings.kernels == "off" and settings.instruction_set != "auto":
        raise InputError("--instruction-set is for draftline's kernels, which are off: drop one of the two.")
    if settings.grammar and settings.json_schema:
        raise InputError("--grammar and --json-schema would each decide the text: drop one of the two.")
    if settings.reasoning_effort and settings.think is False:
        raise InputError(
            "--reasoning-effort is for thinking, which --no-think turns off: drop one of the two."
        )
    return settings
