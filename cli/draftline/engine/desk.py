"""The layer between an `Engine` and its runtime. It takes requests from any thread, one at a time.

`batch` and `serve` use it directly. Their answers are generated whether or not anybody reads them.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from draftline.engine.answer import Answer
from draftline.engine.loop import forked_while_busy
from draftline.engine.request import Completion, Request
from draftline.engine.runtime import Runtime
from draftline.errors import RunError
from draftline.settings.resolve import request_settings
from draftline.settings.schema import Settings
from draftline.text.messages import Prompt


class Desk:
    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self.runtime, self.settings = runtime, settings
        self.lock, self.is_closed = threading.RLock(), False
        self._process = os.getpid()

    def with_model_defaults(self, settings: Settings) -> Settings:
        """Returns the settings with the model's own sampling defaults filled in."""
        return settings.with_defaults(self.runtime.sampling_defaults)

    def request(self, prompt: Prompt | Completion, options: Mapping[str, object]) -> Request:
        return Request.of(prompt, self.with_model_defaults(request_settings(self.settings, options)))

    def tokenize(self, request: Request, *, must_fit: bool = True) -> list[int]:
        with self.opened():
            return self.runtime.tokenize(request, must_fit=must_fit)

    def prepare(self, request: Request) -> Answer:
        with self.opened():
            return self.runtime.prepare(request)

    def begin(self, answer: Answer, *, is_followed: bool = False) -> None:
        """Submits a prepared answer. This never blocks, not even while another thread is in `prepare`.

        With `is_followed`, the answer calls its `notify` after each token, and not only at the end.
        """
        answer.waits_for_reader, answer.is_followed = False, is_followed
        self.runtime.passes.submit(answer.job)

    def submit(self, prompt: Prompt | Completion, options: Mapping[str, object]) -> Answer:
        with self.opened():
            self.begin(answer := self.prepare(self.request(prompt, options)))
        return answer

    def cancel(self, answer: Answer) -> None:
        self.runtime.passes.cancel(answer.job)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Holds the lock. Raises if the engine is closed, or if the process was forked while it was busy."""
        # After a fork, a thread that held the lock is gone, and would never release it.
        is_forked = os.getpid() != self._process
        if self.runtime.passes.is_orphan or (is_forked and not self.lock.acquire(blocking=False)):
            raise forked_while_busy()
        if is_forked:
            self._process = os.getpid()
            self.lock.release()
        with self.lock:
            if self.is_closed:
                raise RunError("This engine is closed: make a new one.")
            yield
