"""A chat in progress: it takes turns, and keeps them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from draftline.commands.chat.conversation import Conversation
from draftline.commands.chat.store import Autosave
from draftline.commands.terminal.answer import View, deliver, is_unusable
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.reply import Reply
from draftline.errors import RunError
from draftline.settings.resolve import as_options, request_settings
from draftline.settings.schema import OPTIONS, Settings
from draftline.text.messages import Message
from draftline.warm.client import Client

SETTABLE = [name for name, option in OPTIONS.items() if option.scope == "request" and name != "raw"]


@dataclass
class Session:
    engine: Client
    settings: Settings
    reporter: TerminalReporter
    conversation: Conversation
    autosave: Autosave | None
    view: View = "markdown"
    attached: list[str] = field(default_factory=list)
    """The texts of files, which go before the next message."""
    unanswered: str = ""
    """A message that failed, or was stopped before any reply."""
    saved_as: dict[Path, tuple[int, ...]] = field(default_factory=dict)
    """The files that /save has written this chat to, and the version that it left."""
    listed: list[Path] = field(default_factory=list)
    """The chats that /load last listed, whose numbers must not shift before one is chosen."""
    replies: list[Reply] = field(default_factory=list)
    has_unusable_reply: bool = False

    def say(self, text: str, in_place_of: int | None = None) -> None:
        """Sends a message. With `in_place_of`, it replaces the turn that starts there, and all later ones."""
        before, self.unanswered = self.conversation, text
        kept = before if in_place_of is None else before.before(in_place_of)
        try:
            self.answer(kept.saying("user", "\n\n".join([*self.attached, text])), self.settings)
        finally:
            if self.conversation is not before:
                self.attached = []

    def answer(self, asked: Conversation, settings: Settings) -> None:
        """Ctrl-C keeps as much of the reply as was shown. If that is nothing, the chat stays as it was."""
        options, size = as_options(settings, "request"), self.engine.context_size

        def count_tokens(messages: list[Message]) -> int:
            return len(self.engine.tokenize(messages, **options))

        fitted = asked.fitted(count_tokens, size - min(settings.max_tokens or size // 4, size // 2))
        stream = self.engine.stream(fitted.seen, **options)
        if gone := sum(asked.forgotten <= start < fitted.forgotten for start in asked.turns):
            self.reporter.note(
                f"The context of {size:,} tokens is full, so the model no longer sees the oldest "
                f"{f'{gone} turns' if gone > 1 else 'turn'}: raise --ctx-size to keep more."
            )
        reply = deliver(
            stream,
            settings,
            self.reporter,
            keep=lambda text: self.keep(fitted.saying("assistant", text)),
            view=self.view,
        )
        self.replies.append(reply)
        self.has_unusable_reply |= is_unusable(reply, settings, self.view)

    def attach(self, text: str) -> int:
        """Puts a file before the next message. Returns the tokens of all attached files, which must fit."""
        tokens = self.engine.tokenize("\n\n".join([*self.attached, text]))
        self.attached.append(text)
        return len(tokens)

    def keep(self, conversation: Conversation) -> None:
        self.conversation, self.unanswered = conversation, ""
        self._save()

    def _save(self) -> None:
        try:
            if self.autosave:
                self.autosave.write(self.conversation, self.settings)
        except RunError as error:
            self.reporter.note(str(error))

    def start(self, conversation: Conversation) -> None:
        """Starts another conversation, and leaves the file of the last one as it is."""
        self.conversation, self.attached, self.unanswered, self.saved_as = conversation, [], "", {}
        self.autosave = self.autosave and Autosave()
        if conversation.messages:
            self.keep(conversation)

    def change(self, values: Mapping[str, object], loaded: Conversation | None = None) -> None:
        """Changes settings, and perhaps the conversation. Nothing changes if the engine refuses them."""
        settings = request_settings(self.settings, values)
        self.engine.validate("Hi", **as_options(settings, "request"))
        self.settings = settings
        if loaded:
            self.start(loaded)
        elif self.conversation.messages:
            self._save()
