"""Renders chat templates. They come from downloaded files, so they run in a separate, limited process."""

import json
import re
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from draftline.errors import InputError, RunError, brief
from draftline.text.arrangements import arrangements
from draftline.text.messages import Message
from draftline.text.reasoning import Format, format_of
from draftline.text.tools import formats


class Thinking(NamedTuple):
    """Whether the model should think, and how hard. None leaves a choice to the template."""

    wanted: bool | None = None
    effort: str | None = None


_TEMPLATE_DEFAULT = Thinking()
_MOST_RENDERERS, _PATIENCE_SECONDS = 4, 0.1
_EFFORTS = {"low": ("minimal", "medium"), "medium": ("high", "low"), "high": ("xhigh", "max", "medium")}
"""For a template that refuses one of our levels, the nearest others."""
_SWITCHES = re.compile("/no_think|/think|/system_override")
"""SmolLM3's template obeys these in a system message, and takes them out of it."""


class Sandbox:
    """The processes that render. One starts at once, and more only if a slow template makes others wait."""

    def __init__(self) -> None:
        self._idle: SimpleQueue[_Renderer] = SimpleQueue()
        self._all: weakref.WeakSet[_Renderer] = weakref.WeakSet()
        self._idle.put(self._new())

    def render(self, source: str, variables: dict[str, object]) -> dict[str, str]:
        """Returns a dict with one key: `text` or `error`. Several threads may call it at once."""
        renderer = None
        while not renderer:
            try:
                renderer = self._idle.get(timeout=_PATIENCE_SECONDS)
            except Empty:
                renderer = self._new() if len(self._all) < _MOST_RENDERERS else None
        try:
            return renderer.render(source, variables)
        finally:
            self._idle.put(renderer)

    def close(self) -> None:
        for renderer in [*self._all]:
            renderer.close()

    def _new(self) -> "_Renderer":
        self._all.add(renderer := _Renderer())
        return renderer


class _Renderer:
    def __init__(self) -> None:
        self._start()

    def render(self, source: str, variables: dict[str, object]) -> dict[str, str]:
        if self._process.poll() is not None:
            self.close()
            self._start()
        process, answer = self._process, ""
        assert process.stdin
        assert process.stdout
        try:
            with suppress(BrokenPipeError):
                print(json.dumps([source, variables]), file=process.stdin, flush=True)
                answer = process.stdout.readline()
        finally:
            if not answer.endswith("\n"):  # After Ctrl-C, a late answer would go to the next request.
                self.close()
        if not answer.endswith("\n") and process.returncode > 0:
            raise RunError(
                f"{sys.executable} could not run the chat template: reinstall draftline, or use --raw."
            )
        return dict(json.loads(answer)) if answer.endswith("\n") else {"error": "it runs without end"}

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("renderer.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Out of the reach of Ctrl-C.
        )
        self.close = weakref.finalize(self, _end, self._process)


def _end(process: subprocess.Popen[str]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    subject: str
    """How an error message refers to the template."""
    sandbox: Sandbox
    bos: str
    eos: str
    variables: Mapping[str, object] = field(default_factory=dict)
    """The user's own, such as `preserve_thinking`. They cannot replace those that `render` gives."""

    @property
    def reasoning(self) -> Format | None:
        return format_of(self.source)

    @property
    def knows_effort(self) -> bool:
        return "reasoning_effort" in self.source

    @property
    def calls(self) -> formats.CallFormat | None:
        return formats.format_of(self.source)

    def render(
        self, messages: Sequence[Message], think: Thinking = _TEMPLATE_DEFAULT, tools: Sequence[Any] = ()
    ) -> str:
        """Render the conversation up to where the assistant is to speak. No system message is ever lost."""
        think = self._with_known_effort(think)
        *tries, last_resort = arrangements(messages)
        systems = (message["content"] for message in messages if message["role"] == "system")
        wanted = [part.strip() for system in systems for part in _SWITCHES.split(system)]
        for arrangement in tries:
            with suppress(InputError):
                text = self._render(arrangement, think, tools)
                if all(one in text for one in wanted):
                    return text
        return self._render(last_resort, think, tools)

    def _with_known_effort(self, think: Thinking) -> Thinking:
        for effort in (think.effort, *_EFFORTS[think.effort]) if think.effort and self.knows_effort else ():
            with suppress(InputError):
                self._render([{"role": "user", "content": "Hi"}], trial := think._replace(effort=effort), ())
                return trial
        return think

    def _render(self, messages: Sequence[Message], think: Thinking, tools: Sequence[Any]) -> str:
        variables = {
            **{name: value for name, value in self.variables.items() if name != "tools"},
            "messages": messages,
            "add_generation_prompt": True,
            "bos_token": self.bos,
            "eos_token": self.eos,
        }
        given = {"enable_thinking": think.wanted, "reasoning_effort": think.effort, "tools": tools or None}
        answer = self.sandbox.render(
            self.source, variables | {name: value for name, value in given.items() if value is not None}
        )
        if "error" in answer:
            raise InputError(
                f"{self.subject} failed ({brief(Exception(answer['error']))}): change the messages, give "
                "another with --chat-template, or skip it with --raw."
            )
        text, reasoning = answer["text"], self.reasoning
        if think.wanted is not False or not reasoning:
            return text
        if text.rstrip().endswith(reasoning.opens):  # Some templates always open the reasoning.
            return f"{text}\n{reasoning.closes}{reasoning.before_answer}"
        return text if "enable_thinking" in self.source else text + reasoning.skip
