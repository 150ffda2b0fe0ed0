"""A forked process that answers requests one by one."""

import os
import signal
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, suppress
from multiprocessing import connection, get_context
from typing import Any

_PR_SET_PDEATHSIG = 1
Answerer = AbstractContextManager[Callable[[Any], Any]]


class Forked:
    """A child process. `answerer` is entered in it, and gives the function that answers each request."""

    def __init__(self, answerer: Answerer) -> None:
        self._connection, theirs = connection.Pipe()
        self._process = get_context("fork").Process(target=_answer_all, args=(answerer, theirs))
        self._process.start()
        theirs.close()

    def ask(self, request: object) -> None:
        with suppress(BrokenPipeError):  # it has died, which `answer` will show
            self._connection.send(request)

    def answer(self) -> Any:
        """The answer to the last request, or None if the process has died."""
        try:
            return self._connection.recv()
        except (EOFError, ConnectionResetError):
            return None

    def terminate(self) -> None:
        self._process.terminate()

    def dismiss(self) -> None:
        """Tell the process to exit."""
        self.ask(None)

    def join(self) -> None:
        self._process.join()
        self._connection.close()

    def fileno(self) -> int:
        return self._connection.fileno()


def with_answers(processes: Collection[Forked], timeout: float) -> Iterator[Forked]:
    """Those that have answered or died, after waiting up to `timeout` seconds for one."""
    ready = connection.wait([each.fileno() for each in processes], timeout)
    return (each for each in processes if each.fileno() in ready)


def _answer_all(answerer: Answerer, requests: "connection.Connection[Any, Any]") -> None:
    parent = os.getppid()
    with suppress(AttributeError):  # only Linux can end it with its parent
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    with answerer as answer:
        while os.getppid() == parent and (request := requests.recv()) is not None:
            requests.send(answer(request))
