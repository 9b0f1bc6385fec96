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
from draftline.models.header import Header
from draftline.placement import memory
from draftline.placement.pair import Pair, pair_to_load
from draftline.placement.placer import context_for, roomy_context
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
    header: Header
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
        self._asked: dict[str, Settings] = {}
        """Each profile's settings, before a context was chosen for it."""
        self._available = memory.available()

    def start(self, settings: Settings, profile: str | None, alias: str | None) -> Served:
        """Fetches and loads the default model. `profile` is the name of the one that it comes from."""
        self._settings, self._profile = settings, profile and profile.lower()
        self._found[""] = self._sized(settings, pair_to_load(settings, self._notes))
        with self._pool.engine(self._found[""], Notes(self._notes), FOR_EVER) as engine:
            engine.validate("Hi")  # Defaults that no request could use are an error now.
            return self._served(alias or engine.model_name, "", FOR_EVER)

    def offered(self) -> list[Served]:
        return [served for name in sorted(profiles.available()) if (served := self.named(name))]

    def named(self, name: str) -> Served | None:
        """Returns the profile of this name, or None if the default is to answer. A path is no name."""
        name = name.lower()
        if not name or name not in profiles.available():
            return None
        if name == self._profile:
            return self._served(name, "", FOR_EVER)
        with suppress(DraftlineError):
            # What reaches the disk or the log is for the server's operator to say, and not for a profile.
            own = {one: getattr(self._settings, one) for one in ("prompt_cache", "verbose")}
            settings = replace(resolve(name, self._flags), offline=True, **own)
            if settings.raw or settings.rpc:
                return None
            if self._asked.get(name) != settings or self._found[name].is_stale:
                self._found[name], self._asked[name] = self._on_disk(settings), settings
            return self._served(name, name, self._keep_alive)
        return None

    def _open(self, name: str, keep_alive: float, deadline: float) -> Engine:
        wanted = self._found[name]
        try:
            if not self._pool.has(wanted) and wanted.is_stale:
                self._found[name] = wanted = self._on_disk(replace(wanted.settings, offline=True))
            return self._pool.engine(wanted, Notes(self._notes), keep_alive, deadline)
        except DraftlineError as error:  # It is not the request's fault.
            raise RunError(
                f"The {f'model {name}' if name else 'default model'} cannot be loaded. {error}"
            ) from error

    def _served(self, name: str, key: str, keep_alive: float) -> Served:
        wanted = self._found[key]
        size = context_for(wanted.pair.main, wanted.settings.ctx_size)
        return Served(name, size, wanted.pair.main, partial(self._open, key, keep_alive))

    def _on_disk(self, settings: Settings) -> Wanted:
        pair = pair_to_load(settings, _Silent(), may_fetch=False)
        if pair.draft_failure:
            raise RunError(pair.draft_failure)
        return self._sized(settings, pair)

    def _sized(self, settings: Settings, pair: Pair) -> Wanted:
        if settings.ctx_size is None:
            settings = replace(settings, ctx_size=roomy_context(settings, pair, self._available))
        return Wanted(settings, pair)
