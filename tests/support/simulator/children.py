"""Stand-ins for the processes that an element starts."""

from hpcwdl.engine import in_element


def spawn_child(world, name, function):
    """It belongs to its parent's job, so it gets that job's signals and does not outlive it."""
    parent = world.current
    child = world.spawn(parent.host, name, function)
    child.element = parent.element
    parent.children.append(child)
    parent.on_exit.append(lambda _: world.kill(child))
    child.on_exit.append(lambda _: world.wake(parent))
    return child


class Forked:
    """As node.forked.Forked."""

    def __init__(self, world, answerer):
        self._world, self._parent, self._requests, self.answers = world, world.current, [], []
        self.process = spawn_child(world, "worker", lambda: self._answer_all(answerer))

    def _answer_all(self, answerer):
        with answerer as answer:
            while True:
                while not self._requests:
                    self._world.sleep(86400)
                if (request := self._requests.pop()) is None:
                    return
                self.answers.append(answer(request))
                self._world.wake(self._parent)

    def ask(self, request):
        self._requests.append(request)
        self._world.wake(self.process)

    def answer(self):
        return self.answers.pop() if self.answers else None

    def terminate(self):
        self._world.terminate(self.process)

    def dismiss(self):
        self.ask(None)

    def join(self):
        while self.process.alive:
            self._world.sleep(1)


def with_answers(world, processes, timeout):
    def ready():
        return [each for each in processes if each.answers or not each.process.alive]

    if not ready():
        world.sleep(timeout if timeout < 5 else 3600)  # fewer looks make a seed quicker
    return ready()


class EngineProcess:
    """As node.reporter.EngineProcess, with the real engine."""

    def __init__(self, simulation, run, job, stay):
        self._world, self._status = simulation.world, []

        def main():
            self._world.sleep(0.3)
            self._status.append(simulation.run_python(in_element.main, (run.path, str(job), str(stay))))

        self._process = spawn_child(self._world, "turn", main)
        self._process.dies_of_term = True

    def has_ended(self):
        return not self._process.alive

    def wait(self, *, hurry):
        self._process.is_asked_to_leave = hurry
        while self._process.alive:
            self._world.sleep(60)
        return self._status == [0]
