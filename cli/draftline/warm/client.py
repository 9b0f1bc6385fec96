"""A command's engine: that of the background process while it works, and otherwise one of its own.

Until it needs its own, it imports nothing slow, such as NumPy or llama.cpp.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from draftline.engine.notes import Notes
from draftline.engine.reply import Piece, Reply
from draftline.errors import NotFetchedError, RunError
from draftline.reporting import Advance, Reporter
from draftline.settings.schema import Settings
from draftline.storage import folders, records
from draftline.storage.sockets import Channel, HungError, LostError
from draftline.text.messages import Prompt
from draftline.text.sizes import duration
from draftline.warm import portable, starting

if TYPE_CHECKING:
    from draftline.engine.engine import Engine, Stream


class Client:
    """Has the methods of `Engine` that `run` and `chat` use. With a `keep_alive` of 0, it starts nothing.

    `settings` gain any draft that was found on disk.
    """

    def __init__(self, settings: Settings, reporter: Reporter, keep_alive: float) -> None:
        self.settings, self._notes, self._keep_alive = settings, Notes(reporter), keep_alive
        self._channel: Channel | None = None
        self._own: Engine | None = None
        self.context_size, self.has_chat_template = 0, False
        if keep_alive and not (objection := portable.objection(settings)):
            try:
                self._connected()
            except LostError as error:
                self.note_loss(error)
            else:
                self._say_once_that_it_stays()
                return
        elif keep_alive and settings.keep_alive:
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
                self._call("stream", prompt, portable.options_of(options))
                return WarmStream(self, lambda: self.own_engine().stream(prompt, **options))
            except LostError as error:
                self.note_loss(error)
        return self.own_engine().stream(prompt, **options)

    def own_engine(self) -> "Engine":
        from draftline.engine.engine import Engine
        from draftline.placement.pair import with_draft_on_disk

        if not self._own:
            self.disconnect()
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
        with self._hanging_up_if_cut(), ExitStack() as shown:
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

    def disconnect(self) -> None:
        """Stops any answer. The next call connects again."""
        if self._channel:
            self._channel.close()
        self._channel = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.disconnect()
        if self._own:
            self._own.__exit__(kind, error, trace)

    def _ask(self, method: str, argument: object, **options: object) -> Any:
        if not self._own:
            try:
                return self._call("engine", method, (argument,), portable.options_of(options))
            except LostError as error:
                self.note_loss(error)
        return getattr(self.own_engine(), method)(argument, **options)

    def _call(self, *message: object) -> Any:
        channel = self._connected()
        with self._hanging_up_if_cut():
            channel.send(*message)
        ((_, result),) = self.messages()
        return result

    def _connected(self) -> Channel:
        if not self._channel:
            try:
                self._open()
            except HungError:
                raise
            except LostError:  # It may just have been ending, for want of a model.
                self._open()
            except NotFetchedError:
                self._fetch_and_open()
        assert self._channel
        return self._channel

    def _open(self) -> None:
        settings, self._channel = portable.settings_of(self.settings), starting.connect()
        with self._hanging_up_if_cut():
            opened = self._call("open", settings, self._keep_alive)
        draft, is_open, self.context_size, self.has_chat_template = opened
        if self.settings.is_draft_open:
            self.settings = replace(self.settings, draft=draft, is_draft_open=is_open)

    def _fetch_and_open(self) -> None:
        """The command downloads and converts by itself, so that Ctrl-C stops that at once."""
        from draftline.placement.pair import pair_to_load, with_draft_on_disk

        self.settings = with_draft_on_disk(self.settings, self._notes)
        pair_to_load(self.settings, self._notes)
        with suppress(NotFetchedError):
            return self._open()
        raise LostError("a model could not be fetched")

    @contextmanager
    def _hanging_up_if_cut(self) -> Iterator[None]:
        """What is left of a call that was cut short must not be taken for the answer to the next."""
        try:
            yield
        except BaseException:
            self.disconnect()
            raise

    def _say_once_that_it_stays(self) -> None:
        if not (mark := folders.cache("warm-models-explained.json")).exists():
            self._notes.note(
                f"The model stays loaded for {duration(self._keep_alive)} after its last use, so the next "
                "command starts at once: `draftline stop` unloads it, and --keep-alive 0 prevents this."
            )
            records.write(mark, True)


class WarmStream:
    """A `Stream` from the background process. If that is lost, `again` writes the same answer here."""

    def __init__(self, client: Client, again: "Callable[[], Stream]") -> None:
        self._client, self._again = client, again
        self._reply: Reply | None = None
        self._own: Stream | None = None
        self._loss: LostError | None = None

    @property
    def reply(self) -> Reply:
        reply = self._own.reply if self._own else self._reply
        assert reply
        return reply

    def pieces(self) -> Iterator[Piece]:
        given: list[str] = []
        try:
            for kind, content in self._client.messages():
                if kind == "piece":
                    given.append(content.text)
                    yield content
                else:
                    self._reply = content
        except LostError as error:
            self._loss = error
        if self._loss:
            self._own = self._again()
            yield from _after("".join(given), self._own.pieces())

    def close(self) -> None:
        if self._own:
            self._own.close()
        elif not self._reply:
            self._client.disconnect()
        if self._loss:  # Only now, or it would stand in the middle of the answer.
            self._client.note_loss(self._loss)


def _after(given: str, pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Yields what comes after the text that has been given already."""
    for piece in pieces:
        if not (given.startswith(piece.text) or piece.text.startswith(given)):
            break
        if rest := piece.text[len(given) :]:
            yield piece._replace(text=rest)
        given = given[len(piece.text) :]
    if given:
        raise RunError(
            "The background process was lost, and this answer cannot be repeated exactly: ask again."
        )
