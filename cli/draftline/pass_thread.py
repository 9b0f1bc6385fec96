"""The thread that runs a scheduler, and the only way in for other threads.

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

from draftline.decoding.job import Job
from draftline.decoding.scheduler import Scheduler
from draftline.doorbell import Doorbell
from draftline.errors import RunError


def forked_while_busy() -> RunError:
    return RunError("This process was forked while the engine was busy: make a new Engine in it.")


class PassThread:
    """`abort` is told whether the passes in flight should end early."""

    def __init__(self, scheduler: Scheduler, abort: Callable[[bool], None]) -> None:
        self._scheduler, self._abort = scheduler, abort
        self._lock = threading.Lock()
        self._inbox: deque[Callable[[], None]] = deque()
        self._thread: threading.Thread | None = None
        self._jobs: set[Job] = set()
        """Those that have been submitted, and have not been seen to end."""
        self.is_orphan = False
        """Whether this process was forked while the thread ran, and so has lost it in the middle of a step.
        """
        _ALL.add(self)

    def submit(self, job: Job) -> None:
        self._send(partial(self._scheduler.submit, job), job)

    def call(self, function: Callable[[], None]) -> None:
        """Run it between two steps, and wait for that."""
        done, errors = Doorbell(), []

        def run() -> None:
            try:
                function()
            except Exception as error:
                errors.append(error)
            done.ring()

        self._send(run)
        done.wait()
        if errors:
            raise errors[0]

    def wake(self) -> None:
        """After a job may have ceased to be paused."""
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
            time.sleep(0.001)  # Python takes a thread for ended if Ctrl-C interrupts its `join`.

    def _send(self, task: Callable[[], None] | None, job: Job | None = None) -> None:
        if self.is_orphan:
            raise forked_while_busy()
        with self._lock:
            self._inbox.extend(filter(None, [task]))
            self._jobs.update(filter(None, [job]))
            if not self._thread:
                thread = threading.Thread(target=self._run, name="draftline", daemon=False)
                # `start` waits on an Event, which is not safe where Ctrl-C can land: see doorbell.py.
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
            except Exception as error:  # Even its own tidying up failed. Nobody must wait for ever.
                for job in self._scheduler.jobs:
                    job.cancelled = True
                    job.finish(error)

    def _before_fork(self) -> None:
        """A request's caller may get here while the thread is still tidying up after it."""
        if all(job.cancelled or job.listener.has_ended for job in [*self._jobs]):
            self._join()

    def _in_child(self) -> None:
        self.is_orphan = self._thread is not None or self._lock.locked()


_ALL: weakref.WeakSet[PassThread] = weakref.WeakSet()


def _for_each(method: Callable[[PassThread], None]) -> None:
    for passes in [*_ALL]:
        method(passes)


os.register_at_fork(
    before=partial(_for_each, PassThread._before_fork),
    after_in_child=partial(_for_each, PassThread._in_child),
)
