"""The threads that read batches in the background.

`ThreadPoolExecutor` would not do: Python waits for its threads as it exits, so one read that hangs would
outlast Ctrl-C.
"""

import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_JOIN_TIMEOUT = 1.0  # seconds to wait for the threads to end
_POLL = 0.1  # seconds; on Windows, Ctrl-C does not end a wait

Setting = Callable[[], contextlib.AbstractContextManager[Any]]
_Jobs = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class Workers:
    """Up to `count` threads, which begin tasks in the order given, inside the context `setting()`.

    With none, a task runs as it is submitted.
    """

    def __init__(self, count: int, setting: Setting) -> None:
        self._count, self._setting = count, setting
        self._jobs, self._threads, stopped = _Jobs(), list[threading.Thread](), threading.Event()
        self.is_stopped = stopped.is_set
        self.stop = weakref.finalize(self, _stop, stopped, self._jobs, self._threads)  # also as Python exits

    def submit(self, task: Callable[[], Any]) -> Callable[[], Any]:
        """Return a function that waits for the task, and gives its result or raises its error."""
        if not self._count:
            result = task()
            return lambda: result
        if len(self._threads) < self._count:
            arguments = self._jobs, self._setting, self.is_stopped
            thread = threading.Thread(target=_work, args=arguments, name="DataLoader", daemon=True)
            self._threads.append(thread)
            thread.start()
        future = Future[Any]()
        self._jobs.put((future, task))
        return lambda: _result_of(future)


def _result_of(future: Future[Any]) -> Any:
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(_POLL)
    return future.result()


def _work(jobs: _Jobs, setting: Setting, is_stopped: Callable[[], bool]) -> None:
    while (job := jobs.get()) is not None and not is_stopped():
        future, task = job
        try:
            with setting():
                future.set_result(task())
        except BaseException as error:
            future.set_exception(error)
        del job, future, task  # or an idle thread would keep its last batch


def _stop(stopped: threading.Event, jobs: _Jobs, threads: list[threading.Thread]) -> None:
    """A thread that is still inside a user's call after `_JOIN_TIMEOUT` ends when that call returns."""
    stopped.set()
    for _ in threads:
        jobs.put(None)
    deadline = time.monotonic() + _JOIN_TIMEOUT
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():  # the collector may run in one
            thread.join(max(deadline - time.monotonic(), 0))
