"""The models that the server offers: its default, and every profile whose models are on disk."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from draftline.engine.engine import Engine
from draftline.engine.notes import Notes
from draftline.engine.pool import FOR_EVER, ModelPool, Wanted
from draftline.errors import DraftlineError, RunError
from draftline.placement.pair import pair_to_load
from draftline.placement.placer import context_for
from draftline.reporting import Reporter
from draftline.settings import profiles
from draftline.settings.resolve import resolve
from draftline.settings.schema import Settings

_OF_ONE_MODEL = {
    *("model", "draft", "lora", "chat_template", "logit_bias", "ctx_size_draft"),
    *("gpu_layers", "gpu_layers_draft", "tensor_split", "n_cpu_moe", "rpc"),
}
"""These flags of `serve` are for its default model alone."""


class Served(NamedTuple):
    name: str
    context_size: int
    open: Callable[[float], AbstractContextManager[Engine]]
    """Loads the model if need be, and keeps it loaded until the end of the `with` block.

    It takes the time until which it may wait for memory.
    """


class _Silent(Reporter):
    def note(self, text: str) -> None:
        pass


class Catalog:
    """Its methods read the disk, so the event loop must call them in a thread.

    `flags` are those of `serve`. A profile's models stay loaded for `keep_alive` seconds after a request.
    """

    def __init__(
        self, pool: ModelPool, flags: Mapping[str, object], keep_alive: float, reporter: Reporter
    ) -> None:
        self._pool, self._keep_alive, self._notes = pool, keep_alive, Notes(reporter)
        self._flags = {name: value for name, value in flags.items() if name not in _OF_ONE_MODEL}
        self._found: dict[str, Wanted] = {}

    def start(self, settings: Settings, profile: str | None, alias: str | None) -> Served:
        """Fetches and loads the default model. `profile` is the name of the one that it comes from."""
        self._settings, self._profile = settings, profile and profile.lower()
        self._found[""] = Wanted(settings, pair_to_load(settings, self._notes))
        with self._pool.engine(self._found[""], Notes(self._notes), FOR_EVER) as engine:
            engine.validate("Hi")  # Defaults that no request could use are an error now.
            return Served(alias or engine.model_name, engine.context_size, partial(self._open, "", FOR_EVER))

    def offered(self) -> list[Served]:
        return [served for name in sorted(profiles.available()) if (served := self.named(name))]

    def named(self, name: str) -> Served | None:
        """Returns the profile of this name, or None if the default is to answer. A path is no name."""
        name = name.lower()
        if not name or name not in profiles.available():
            return None
        if name == self._profile:
            default = self._found[""]
            size = context_for(default.pair.main, default.settings.ctx_size)
            return Served(name, size, partial(self._open, "", FOR_EVER))
        with suppress(DraftlineError):
            # What reaches the disk or the log is for the server's operator to say, and not for a profile.
            own = {one: getattr(self._settings, one) for one in ("prompt_cache", "verbose")}
            settings = replace(resolve(name, self._flags), offline=True, **own)
            if settings.raw or settings.rpc:
                return None
            known = self._found.get(name)
            if not known or known.settings != settings or known.is_stale:
                self._found[name] = known = _on_disk(settings)
            size = context_for(known.pair.main, settings.ctx_size)
            return Served(name, size, partial(self._open, name, self._keep_alive))
        return None

    def _open(self, name: str, keep_alive: float, deadline: float) -> Engine:
        wanted = self._found[name]
        try:
            if not self._pool.has(wanted) and wanted.is_stale:
                self._found[name] = wanted = _on_disk(replace(wanted.settings, offline=True))
            return self._pool.engine(wanted, Notes(self._notes), keep_alive, deadline)
        except DraftlineError as error:  # It is not the request's fault.
            raise RunError(
                f"The {f'model {name}' if name else 'default model'} cannot be loaded. {error}"
            ) from error


def _on_disk(settings: Settings) -> Wanted:
    pair = pair_to_load(settings, _Silent(), may_fetch=False)
    if pair.draft_failure:
        raise RunError(pair.draft_failure)
    return Wanted(settings, pair)
