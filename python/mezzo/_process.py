"""The threads that run the C++ library, and the ranks that mpirun has started."""

import atexit
import functools
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from . import _native

type Job = tuple[Callable[[], Any], Future[Any]]


@functools.cache
def _first_user() -> int:
    return os.getpid()


def _require_own_process() -> None:
    if _first_user() != os.getpid():
        raise _native.Error("Mezzo's threads do not survive a fork; start this process with the 'spawn' method")


def _serve(jobs: "queue.SimpleQueue[Job | None]", kept: dict[str, Any]) -> None:
    while job := jobs.get():
        try:
            job[1].set_result(job[0]())
        except Exception as error:
            job[1].set_exception(error.with_traceback(None))
        del job
    kept.clear()


def _stop(jobs: "queue.SimpleQueue[Job | None]", thread: threading.Thread) -> None:
    if _first_user() == os.getpid():
        jobs.put(None)
        if thread is not threading.current_thread():
            thread.join()


class Worker:
    """The library keeps its streams and memory by thread. A caller that only waits can also be interrupted."""

    def __init__(self) -> None:
        _require_own_process()
        self.kept: dict[str, Any] = {}  # ends on that thread
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        thread = threading.Thread(target=_serve, args=(self._jobs, self.kept), name="mezzo", daemon=True)
        thread.start()
        self._finalizer = weakref.finalize(self, _stop, self._jobs, thread)

    def run[Result](self, work: Callable[[], Result]) -> Result:
        """After Ctrl-C the work goes on to its end, and the next waits for it."""
        _require_own_process()
        if not self._finalizer.alive:
            raise _native.Error("the program is ending")
        outcome: Future[Result] = Future()
        self._jobs.put((work, outcome))
        return outcome.result()


@functools.cache
def world() -> _native.Group:
    group = _native.Group.join()
    owner = os.getpid()
    # After an exception the other ranks must be stopped, and not waited for.
    atexit.register(lambda: group.leave(hasattr(sys, "last_exc")) if os.getpid() == owner else None)
    return group


def rank() -> int:
    """Which of mpirun's processes this is; 0 without it."""
    return world().rank


def ranks() -> int:
    """How many processes mpirun has started; 1 without it."""
    return world().size
