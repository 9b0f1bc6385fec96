"""A command's engine: that of the background process while it works, and otherwise one of its own.

Until it needs its own, it imports nothing slow, such as NumPy or llama.cpp.
"""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from draftline.engine.notes import Notes
from draftline.errors import DraftlineError, NotFetchedError
from draftline.reporting import Advance, Reporter
from draftline.settings.schema import Settings
from draftline.storage import folders, records
from draftline.storage.sockets import Channel, LostError
from draftline.text.messages import Prompt
from draftline.text.sizes import duration
from draftline.warm import portable, starting
from draftline.warm.stream import WarmStream

if TYPE_CHECKING:
    from draftline.engine.engine import Engine, Stream


class Client:
    """Has the methods of `Engine` that `run` and `chat` use. With a `keep_alive` of 0, it starts nothing.

    `settings` gain any draft that was found on disk.
    """

    def __init__(self, settings: Settings, reporter: Reporter, keep_alive: float) -> None:
        self.settings, self._notes, self._keep_alive = settings, Notes(reporter), keep_alive
        self._channel: Channel | None = None
        self._mark: bytes | None = None
        """It follows what is left of a call that was cancelled."""
        self._own: Engine | None = None
        self.context_size, self.has_chat_template = 0, False
        if keep_alive and not (objection := portable.objection(settings)):
            try:
                self._connect()
            except LostError as error:
                self.own_engine()  # If the model is what ended the process, its error is all there is to say.
                self.note_loss(error)
            else:
                self._say_once_that_it_stays()
            return
        if keep_alive and settings.keep_alive:
            self._notes.note(f"--keep-alive changes nothing here, as {objection}.")
        self.own_engine()

    def tokenize(self, prompt: Prompt, **options: object) -> list[int]:
        return list(self._ask("tokenize", prompt, **options))

    def validate(self, prompt: Prompt, **options: object) -> None:
        self._ask("validate", prompt, **options)

    def with_model_defaults(self, settings: Settings) -> Settings:
        filled: Settings = self._ask("with_model_defaults", settings)
        return filled

    def stream(self, prompt: Prompt, **options: object) -> "Stream | WarmStream":
        """`options` must be all of a request's. The seed is drawn here, so that an answer can be repeated."""
        if not self._own:
            options |= {"seed": secrets.randbits(32)} if options["seed"] is None else {}
            try:
                self._have_draft_for(options)
                self._call("stream", prompt, portable.options_of(options))
                return WarmStream(self, lambda: self.own_engine().stream(prompt, **options))
            except LostError as error:
                self.note_loss(error)
        return self.own_engine().stream(prompt, **options)

    def own_engine(self) -> "Engine":
        from draftline.engine.engine import Engine
        from draftline.placement.pair import with_draft_on_disk

        if not self._own:
            self._disconnect()
            self.settings = with_draft_on_disk(self.settings, self._notes)
            self._own = own = Engine.from_settings(self.settings, self._notes)
            self.context_size, self.has_chat_template = own.context_size, own.has_chat_template
        return self._own

    def note_loss(self, error: LostError) -> None:
        self._notes.note(f"This command does without the background process, as {error}.")

    def messages(self) -> Iterator[tuple[str, Any]]:
        """Yields the pieces of the call in progress, and then its result. It shows notes and progress."""
        assert self._channel
        bars: list[tuple[ExitStack, Advance]] = []
        with self._cancelling_if_cut(), ExitStack() as shown:
            while True:
                kind, *content = self._channel.receive()
                if kind == "note":
                    self._notes.note(*content)
                elif kind == "begin":
                    bar = shown.enter_context(ExitStack())
                    bars.append(
                        (bar, bar.enter_context(self._notes.progress(content[0], in_bytes=content[1])))
                    )
                elif kind == "advance":
                    bars[-1][1](*content)
                elif kind == "end":
                    bars.pop()[0].close()
                elif kind == "piece":
                    yield kind, content[0]
                elif kind == "fail":
                    raise LostError(content[0])
                else:
                    break
        if kind == "raise":
            raise content[0]
        yield kind, content[0]

    def cancel(self) -> None:
        """Stops the call in progress. The connection stays, and with it the model."""
        if self._channel and not self._mark:
            self._mark = secrets.token_hex().encode()
            with suppress(LostError):
                self._channel.send("cancel", self._mark)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._disconnect()
        if self._own:
            self._own.__exit__(kind, error, trace)

    def _ask(self, method: str, argument: object, **options: object) -> Any:
        if not self._own:
            try:
                self._have_draft_for(options)
                return self._call("engine", method, (argument,), portable.options_of(options))
            except LostError as error:
                self.note_loss(error)
        return getattr(self.own_engine(), method)(argument, **options)

    def _call(self, *message: object) -> Any:
        if not self._channel:
            self._connect()
        assert self._channel
        try:
            if self._mark:
                self._channel.skip_to(self._mark)
                self._mark = None
            self._channel.send(*message)
        except BaseException:  # Half of a message may have been sent.
            self._disconnect()
            raise
        ((_, result),) = self.messages()
        return result

    def _have_draft_for(self, options: Mapping[str, Any]) -> None:
        """Moves to a pair with the draft model if a chat, which began without, now asks for it."""
        before = self.settings
        asked = replace(before, **{name: options[name] for name in {"strategy", "drafters"} & options.keys()})
        if before.draft and asked.drafts_with("model") and not before.drafts_with("model"):
            self._disconnect()
            self.settings = asked
            try:
                self._connect()
            except DraftlineError:
                self.settings = before
                raise

    def _connect(self) -> None:
        try:
            self._open()
        except NotFetchedError:
            self._fetch_and_open()

    def _open(self, *, may_retry: bool = True) -> None:
        settings = portable.settings_of(self.settings)
        self._channel = channel = starting.connect()
        try:
            opened = self._call("open", settings, self._keep_alive)
        except BaseException as error:
            self._disconnect()
            if may_retry and type(error) is LostError and not channel.has_heard:
                return self._open(may_retry=False)  # The process was just ending, for want of a model.
            raise
        draft, is_open, self.context_size, self.has_chat_template = opened
        if self.settings.is_draft_open:
            self.settings = replace(self.settings, draft=draft, is_draft_open=is_open)
        return None

    def _disconnect(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = self._mark = None

    def _fetch_and_open(self) -> None:
        """The command downloads and converts by itself, so that Ctrl-C stops that at once."""
        from draftline.placement.pair import pair_to_load, with_draft_on_disk

        self.settings = with_draft_on_disk(self.settings, self._notes)
        pair_to_load(self.settings, self._notes)
        with suppress(NotFetchedError):
            return self._open()
        raise LostError("a model could not be fetched")

    @contextmanager
    def _cancelling_if_cut(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, OSError):
            self.cancel()
            raise

    def _say_once_that_it_stays(self) -> None:
        if not (mark := folders.cache("warm-models-explained.json")).exists():
            self._notes.note(
                f"The model stays loaded for {duration(self._keep_alive)} after its last use, so the next "
                "command starts at once: `draftline stop` unloads it, and --keep-alive 0 prevents this."
            )
            records.write(mark, True)
