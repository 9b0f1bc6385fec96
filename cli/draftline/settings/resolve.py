"""Precedence: a flag beats the profile, which beats what it extends, which beats the default."""

import os
from collections.abc import Mapping
from dataclasses import replace

from draftline.errors import InputError
from draftline.settings import profiles
from draftline.settings.schema import COMMAND_ONLY, OPTIONS, Settings, key
from draftline.settings.values import Layer, check_layer

DEFAULT_PROFILE = "smollm2"

_DRAFT_SHAPE = {"draft_max", "draft_min", "draft_p_min"}


def resolve(profile: str | os.PathLike[str] | None, overrides: Mapping[str, object]) -> Settings:
    """The final settings for a profile (None: the default one) and the flags given with it."""
    flags = check_layer(overrides, _as_flag)
    name = os.environ.get("DRAFTLINE_PROFILE") or DEFAULT_PROFILE if profile is None else os.fspath(profile)
    settings = Settings()
    for layer in profiles.load(name):
        settings = _apply(settings, layer)
    if profile is None and "model" in flags:
        settings = replace(settings, draft=None)
    settings = _checked(_apply(settings, flags))
    if not settings.model:
        raise InputError("No main model is set: give one with --model, or as model in the profile.")
    return settings


def engine_settings(profile: str | os.PathLike[str] | None, options: Mapping[str, object]) -> Settings:
    """`resolve`, refusing options that an engine would ignore."""
    _refuse_command_options(check_layer(options, _as_flag))
    return resolve(profile, options)


def request_settings(settings: Settings, overrides: Mapping[str, object]) -> Settings:
    """An engine's settings with one request's own on top."""
    layer = check_layer(overrides, _as_flag)
    _refuse_command_options(layer)
    for name in layer:
        if OPTIONS[name].scope != "request":
            raise InputError(f"{name} cannot change for one request: give it when the Engine is made.")
    return _checked(_apply(settings, layer))


def _refuse_command_options(layer: Layer) -> None:
    if names := sorted(COMMAND_ONLY & layer.keys()):
        raise InputError(f"{names[0]} is an option of the command line only: leave it out.")


def _as_flag(written: str) -> str:
    return f"--{key(written)}"


def _apply(settings: Settings, layer: Layer) -> Settings:
    # Shaping the draft asks for a chain, whatever strategy a lower level chose.
    implied: Layer = {"strategy": "fixed"} if _DRAFT_SHAPE & layer.keys() else {}
    if layer.get("accept", "lenient") != "lenient":
        implied["lenience"] = None
    result = replace(settings, **(implied | layer))
    return replace(result, draft=None) if (result.draft or "").strip().lower() == "none" else result


def _checked(settings: Settings) -> Settings:
    if settings.strategy != "off" and settings.draft_min > settings.longest_draft:
        raise InputError(
            f"--draft-min {settings.draft_min} is above --draft-max {settings.longest_draft}, so no "
            "draft would ever be verified: lower the first or raise the second."
        )
    usable = {"model"} if settings.draft else set()
    usable |= {"repeats"} if settings.strategy == "fixed" else {"repeats", "phrases"}
    if settings.strategy != "off" and settings.drafters and usable.isdisjoint(settings.drafters):
        raise InputError(
            f"--drafters {','.join(settings.drafters)} leaves nothing to draft with, as model needs --draft "
            "and phrases needs --strategy auto: add repeats, or use --strategy off."
        )
    if settings.lenience is not None and settings.accept != "lenient":
        raise InputError(
            "--lenience is only for --accept lenient, which changes the text: add that, or drop it."
        )
    if settings.raw and settings.system:
        raise InputError("A system prompt needs the chat template, which --raw skips: drop one of the two.")
    return settings
