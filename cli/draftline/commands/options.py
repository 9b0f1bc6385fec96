"""Declares a command's options: its own, and the settings that it shares with profiles and other commands."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer

from draftline.errors import InputError
from draftline.reporting import Reporter
from draftline.settings.schema import COMMAND_ONLY, MODEL_DEFAULTS, OPTIONS, SWITCHES, TYPES, Settings, key

if TYPE_CHECKING:
    from draftline.warm.client import Client

Command = Callable[..., None]


def option(usage: str, text: str, **more: Any) -> Any:
    """Declares an option as its help shows it, such as `-o --output FILE`."""
    flags = [word for word in usage.split() if word.startswith("-")]
    metavar = next((word for word in usage.split() if word not in flags), None)
    return typer.Option(*flags, metavar=metavar, help=text, **more)


def profile_names(incomplete: str) -> list[str]:
    """Returns the names of the profiles, for completion in the shell."""
    from draftline.settings import profiles

    return [name for name in sorted(profiles.available()) if name.startswith(incomplete)]


_PROFILE = option(
    "-P --profile NAME|FILE",
    "A named set of options, with its models. `draftline profiles list` shows them. "
    "Default: DRAFTLINE_PROFILE, or else smollm2.",
    rich_help_panel=OPTIONS["model"].panel,
    autocompletion=profile_names,
)


def with_options(
    names: Collection[str] = OPTIONS.keys(), *, profiles: bool = True
) -> Callable[[Command], Command]:
    """The command's first two parameters receive the profile, and the flags that were really given."""

    def decorate(command: Command) -> Command:
        def call(profile: str | None = None, **values: Any) -> None:
            flags = {name: value for name in names if (value := values.pop(name)) is not None}
            if "stop" in flags:
                flags["stop"] = _with_escapes(flags["stop"])
            if flags.get("file") == "-":  # Standard input, which is read in any case.
                del flags["file"]
            if (system := flags.get("system", "")).removeprefix("-").isdecimal():  # llama.cpp's seed.
                Reporter().note(f"-s is the system prompt here. For a seed, use --seed {system}.")
            command(profile, flags, **values)

        own = list(inspect.signature(command).parameters.values())[2:]
        shared = [_parameter("profile", str, _PROFILE)] if profiles else []
        shared += map(_setting, names)
        call.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in own + shared}
        call.__name__, call.__doc__ = command.__name__, command.__doc__
        return call

    return decorate


def for_engine(flags: dict[str, object]) -> dict[str, object]:
    """Returns the flags without those that the command itself acts on."""
    return {name: value for name, value in flags.items() if name not in COMMAND_ONLY}


def client_for(
    settings: Settings, flags: dict[str, object], reporter: Reporter, *, no_save: bool
) -> "Client":
    """Returns the engine of `run` or `chat`, which needs no room for a profile's `parallel`."""
    from draftline.settings.resolve import seconds_to_keep
    from draftline.warm.client import Client

    cached = settings.prompt_cache and (not no_save or "prompt_cache" in flags)
    return Client(
        replace(settings, parallel=None, prompt_cache=cached), reporter, seconds_to_keep(settings, flags)
    )


def with_draft_of(client: "Client", settings: Settings) -> Settings:
    """Returns a command's settings with any draft that its engine has found on disk."""
    return replace(settings, draft=client.settings.draft, is_draft_open=client.settings.is_draft_open)


def check_logprobs(settings: Settings, flags: dict[str, object]) -> None:
    if "logprobs" in flags and settings.logprobs is not None and not settings.json:
        raise InputError("--logprobs are given only in JSON: add --json.")


def whole_numbers(text: str, flag: str, highest: int) -> list[int]:
    """Parses numbers that are separated by commas. Returns them in order, each once."""
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 10 and 1 <= int(word) <= highest for word in words):
        raise InputError(f"{flag} must be whole numbers from 1 to {highest}, such as 1,8, not {text!r}.")
    return sorted(set(map(int, words)))


def _with_escapes(stops: list[str]) -> list[str]:
    """A shell passes on `\\n` as two characters. That may mean them, or a line break, so both stop."""
    return list(dict.fromkeys([*stops, *(stop.replace("\\n", "\n").replace("\\t", "\t") for stop in stops)]))


def _setting(name: str) -> inspect.Parameter:
    setting, kind, default, flag = OPTIONS[name], TYPES[name], getattr(Settings, name), f"--{key(name)}"
    text, words = setting.help, get_args(kind) if get_origin(kind) is Literal else ()
    if name not in SWITCHES and default not in (None, ()):
        text += f" Default: {default}{', unless the model has its own' * (name in MODEL_DEFAULTS)}."
    info = typer.Option(
        f"{flag}/--no-{key(name)}" if name in SWITCHES else flag,
        *setting.aliases,
        metavar=setting.metavar or "|".join(words) or " ",
        help=text,
        show_default=False,
        rich_help_panel=setting.panel,
        autocompletion=(lambda: [*words]) if words else None,
    )
    # Values stay text here, so that a flag is checked by the same code, in the same words, as a profile.
    return _parameter(name, bool if name in SWITCHES else list[str] if default == () else str, info)


def _parameter(name: str, kind: Any, info: object) -> inspect.Parameter:
    annotation = Annotated[kind | None, info]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
