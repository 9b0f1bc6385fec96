"""The engine loop: the thread that runs the scheduler, and the only way to it from other threads.

One thread makes all the passes, so that llama.cpp has one team of threads and Ctrl-C never lands in the
middle of a step. It lives only while there is work: an idle engine holds no thread, and can be forked.
"""

import _thread
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from draftline.decoding.job import Job
from draftline.decoding.scheduler import Scheduler
from draftline.errors import RunError


def forked_while_busy() -> RunError:
    return RunError("This process was forked while the engine was busy: make a new Engine in it.")


class EngineLoop:
    """`abort(True)` is called to end the current pass early, and `abort(False)` before each step."""

    def __init__(self, scheduler: Scheduler, abort: Callable[[bool], None]) -> None:
        self._scheduler, self._abort = scheduler, abort
        self._lock = threading.Lock()
        self._inbox: deque[Callable[[], None]] = deque()
        self._thread: threading.Thread | None = None
        self._jobs: set[Job] = set()
        """The jobs that have been submitted and are not yet known to have ended."""
        self.is_orphan = False
        """Whether this process was forked while the thread ran. A fork loses the thread, even mid-step."""
        _ALL.add(self)

    def submit(self, job: Job) -> None:
        self._send(partial(self._scheduler.submit, job), job)

    def call(self, function: Callable[[], None]) -> None:
        """Runs `function` on the loop's thread between two steps, and waits for it."""
        outcome: SimpleQueue[Exception | None] = SimpleQueue()

        def run() -> None:
            try:
                function()
                outcome.put(None)
            except Exception as error:
                outcome.put(error)

        self._send(run)
        if error := outcome.get():
            raise error

    def check_process(self, job: Job) -> None:
        """Raises if a fork has left `job` without the thread that would end it."""
        if self.is_orphan and not job.listener.has_ended:
            raise forked_while_busy()

    def wake(self) -> None:
        """Restarts the thread if it has stopped. Call this when a paused job may be able to go on."""
        self._send(None)

    def cancel(self, job: Job) -> None:
        job.cancelled = True
        if job in self._jobs and not self.is_orphan:
            if not job.listener.has_ended and all(other.cancelled for other in self._scheduler.running):
                self._abort(True)
            self.wake()

    def close(self) -> None:
        """Cancel every job, and wait until the thread has ended."""
        for job in [*self._jobs]:
            self.cancel(job)
        self._join()

    def _join(self) -> None:
        while not self.is_orphan and self._thread:
            time.sleep(0.001)  # Not `join`: if Ctrl-C interrupts that, Python marks the thread as ended.

    def _send(self, task: Callable[[], None] | None, job: Job | None = None) -> None:
        if self.is_orphan:
            raise forked_while_busy()
        with self._lock:
            if task:
                self._inbox.append(task)
            if job:
                self._jobs.add(job)
            if not self._thread:
                thread = threading.Thread(target=self._run, name="draftline", daemon=False)
                # `start` waits on an Event, whose lock Ctrl-C could leave held for ever.
                _thread.start_new_thread(thread.start, ())
                self._thread = thread

    def _run(self) -> None:
        while True:
            with self._lock:
                if self._thread is not threading.current_thread():  # Ctrl-C came just as it was started.
                    return
                if not self._inbox:
                    self._jobs = {*self._scheduler.jobs}
                    if not self._scheduler.has_work:
                        self._thread = None
                        return
            while self._inbox:
                self._inbox.popleft()()
            self._abort(False)
            try:
                self._scheduler.step()
            except Exception as error:  # The scheduler's error handling failed too. Leave no caller waiting.
                for job in self._scheduler.jobs:
                    job.cancelled = True
                    job.finish(error)

    def _before_fork(self) -> None:
        """If no job is live, waits for the thread, which may still be tidying up after the last one."""
        if all(job.cancelled or job.listener.has_ended for job in [*self._jobs]):
            self._join()

    def _in_child(self) -> None:
        self.is_orphan = self._thread is not None or self._lock.locked()


_ALL: weakref.WeakSet[EngineLoop] = weakref.WeakSet()


def _for_each(method: Callable[[EngineLoop], None]) -> None:
    for loop in [*_ALL]:
        method(loop)


os.register_at_fork(
    before=partial(_for_each, EngineLoop._before_fork),
    after_in_child=partial(_for_each, EngineLoop._in_child),
)
