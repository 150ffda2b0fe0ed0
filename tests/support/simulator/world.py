"""A virtual clock, and processes that take turns on it in an order that only the seed decides."""

import heapq
import itertools
import math
import random
from contextlib import contextmanager

from greenlet import getcurrent, greenlet

EPOCH = 1_800_000_000


class Killed(BaseException):
    """Unwinds a dead process. Whatever it then tries raises this again, so it cannot tidy up."""


class Process:
    """A function that runs on a host."""

    def __init__(self, host, name, pid):
        self.host, self.name, self.pid = host, name, pid
        self.alive = True
        self.terminated = False  # it got TERM
        self.stalled_until = 0
        self.steps_left = math.inf  # until `on_last_step` strikes
        self.on_last_step = None
        self.on_exit = []
        self.read_only = False
        self.element = None  # of the job that it belongs to
        self.children = []
        self.dies_of_term = self.is_asked_to_leave = False
        self.thread = None
        self.turn = 0


class World:
    """Owns the time. An exception in any process ends the simulation."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.skews = {}
        self.processes = {}
        self.current = Process("login1", "nobody", 0)
        self._events, self._order = [], itertools.count(1)
        self._loop = getcurrent()

    def time(self):
        return EPOCH + self.now + self.skews.get(self.current.host, 0)

    def monotonic(self):
        return self.now + 1000 * (self.current.pid % 97)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run(self, until, done=lambda: False):
        while self._events and self._events[0][0] <= until and not done():
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

    @contextmanager
    def acting_as(self, process):
        before, self.current = self.current, process
        try:
            yield
        finally:
            self.current = before

    def spawn(self, host, name, function):
        process = Process(host, name, next(self._order))

        def body():
            status = -9
            try:
                self.check_alive()
                status = function() or 0
            except Killed:
                pass
            process.alive = False
            del self.processes[process.pid]
            for action in process.on_exit:
                self.after(0, action, status)

        process.thread = greenlet(body, self._loop)
        self.processes[process.pid] = process
        self.after(0, self._resume, process, 0)
        return process

    def _resume(self, process, turn):
        if turn == process.turn and process.thread is not None and not process.thread.dead:
            process.turn += 1
            before, self.current = self.current, process
            process.thread.switch()
            self.current = before

    def sleep(self, seconds):
        """Ends early if the process is signalled."""
        assert seconds >= 0
        self.check_alive()
        # Time must pass, or a loop that sleeps for nothing would never end.
        self.after(seconds + 0.001, self._resume, self.current, self.current.turn)
        self._loop.switch()
        self.check_alive()

    def check_alive(self):
        if not self.current.alive:
            raise Killed

    def step(self):
        """Before each thing that a process does to the world. Others may come in between."""
        process = self.current
        self.check_alive()
        if process.thread is getcurrent():
            process.steps_left -= 1
            if process.steps_left == 0:
                process.on_last_step()
                self.check_alive()
            elif self.random.random() < 0.05:
                self.sleep(self.random.random() / 20)

    def stall(self, seconds):
        self.current.stalled_until = self.now + seconds
        while self.now < self.current.stalled_until:
            self.sleep(self.current.stalled_until - self.now)

    def wake(self, process):
        self.after(0, self._resume, process, process.turn)

    def terminate(self, process):
        process.terminated = True
        self.kill(process) if process.dies_of_term else self.wake(process)
        for child in process.children:
            self.terminate(child)

    def kill(self, process):
        process.alive = False
        self.wake(process)
        for child in process.children:
            self.kill(child)

    def end(self):
        for process in list(self.processes.values()):
            process.alive = False
            self._resume(process, process.turn)
