"""From a seed: a cluster, a workflow, and the faults that strike while it runs."""

from support.simulator.simulation import Simulation
from support.simulator.workflow import Command, Workflow
from support.simulator.world import World

from hpcwdl.errors import ErrorType
from hpcwdl.site.settings import LimitsTable, NodeTable, Site
from hpcwdl.units import GIB

MINUTE, HOUR, DAY = 60, 3600, 86400
LOGIN_NODES = ("login1", "login2")
GIVE_UP = 60 * DAY


class Scenario:
    """Nothing moves the run on but its own helper jobs, and now and then a `wait` that is soon killed."""

    def __init__(self, seed):
        self.world = world = World(seed)
        self._random = random = world.random
        self._scale = random.choice([2, 30, 10 * MINUTE, 10 * MINUTE, 8 * HOUR])
        workflow = Workflow(
            random.randint(1, 6),
            random.randint(1, 3),
            self._command,
            time=MINUTE * (2 + self._scale // 40),
            max_retries=random.choice([0, 1, 2]),
            cpus=random.choice([(1,), (4, 1, 1), (1, 4, 2)]),
        )
        delay = random.choice([5, 60])
        site = Site(
            limits=LimitsTable(filesystem_delay=delay),
            node=NodeTable(pack_window=random.choice([0, 600, 600])),
        )
        self.simulation = Simulation(
            world,
            workflow,
            site,
            lag=random.choice([0, 0.9 * delay]),
            max_parallel=random.choice([None, None, None, 2]),
            nodes=random.randint(1, 4),
            slots=random.randint(1, 3),
            array_size=random.choice([2, 1001, 1001]),
            quota=random.choice([None, None, 3, 5, 20]),
            tells_quota=random.random() < 0.7,
            accounting=random.random() < 0.5,
            queue_wait=random.choice([0, 0, MINUTE, 3 * HOUR]),
            node_cpus=random.choice([None, None, 4]),
            forbids_updates=random.random() < 0.1,
            rename=random.choice([str] * 8 + [lambda name: f"lab_{name}", lambda name: "job"]),
        )
        self.slurm = self.simulation.slurm
        self.slurm.lost_replies = random.choice([0, 0, 0.2])
        self.slurm.listing_lag = 0 if self.slurm.lost_replies else random.choice([0] * 7 + [30])
        self._danger = random.choice([0, 0.1, 0.3])
        self.simulation.endanger = self._endanger
        self.was_cancelled = False
        self.faults = []
        for host in (*LOGIN_NODES, *self.slurm.free):
            world.skews[host] = random.choice([0, 0, 90, -90, HOUR, -DAY])
            if random.random() < 0.4:
                self.simulation.files.prompt_hosts.add(host)

    def _command(self):
        random = self._random
        seconds = self._scale * random.random() * (3 if random.random() < 0.05 else 1)
        return Command(
            seconds, failures=random.choice([0] * 18 + [1, 9]), memory=random.choice([0] * 20 + [3 * GIB])
        )

    def play(self):
        world, random, simulation = self.world, self._random, self.simulation
        with simulation.installed():
            waits = random.random() < 0.3
            self._typed(simulation.submit(LOGIN_NODES[0], wait=waits), killed_later=waits)
            kinds = [self._kill, self._preempt, self._fail_node, self._restart_controller, self._fill_quota]
            kinds += [
                self._fill_disk,
                self._look,
                self._wait,
                self._scancel,
                self._fail_prolog,
                self._spoil_node,
            ]
            kinds = 3 * kinds + [self._lose_state, self._cancel]
            for _ in range(random.randint(0, 10)):
                span = random.choice([MINUTE, 3 * self._scale, 3 * self._scale + 3 * HOUR])
                world.after(1 + span * random.random(), self._strike, random.choice(kinds))
            world.run(GIVE_UP)
        return self

    @property
    def has_ended(self):
        run, nodes = self.simulation.run, self.simulation.files.nodes
        return run.outputs in nodes or run.error in nodes

    def _strike(self, fault):
        if not self.has_ended:
            self.faults.append((round(self.world.now), fault.__name__))
            fault()

    def _endanger(self, process):
        """Some processes are killed or stalled at one of their steps."""
        world, random = self.world, self._random
        if random.random() < self._danger and len(self.faults) < 16:
            process.steps_left, stalls = random.randint(1, random.choice([15, 120])), random.random() < 0.3

            def strike():
                self.faults.append((round(world.now), f"{'stall' if stalls else 'kill'} {process.name}"))
                world.stall(random.choice([10, 100])) if stalls else world.kill(process)

            process.on_last_step = strike

    def _typed(self, process, *, killed_later=True):
        """A user whose command died before it had any helper job in the queue types `wait`."""

        def look_back(status):
            if status and not (self._has_helper() or self.has_ended):
                self.world.after(10 * MINUTE, self._strike, self._wait)

        process.on_exit.append(look_back)
        if killed_later:
            self.world.after(self._random.choice([3, 30, 300]), self.world.kill, process)

    def _any_element(self):
        elements = [each for each in self.slurm.running() if each.job.spec.elements]
        return self._random.sample(elements, min(1, len(elements)))

    def _kill(self):
        for element in self._any_element():
            self.world.kill(element.process)

    def _scancel(self):
        for element in self._any_element():
            self.was_cancelled = True
            self.slurm.stop(element, "CANCELLED")

    def _preempt(self):
        for element in self.slurm.running():
            if self._random.random() < 0.5:
                self.slurm.stop(element, "PREEMPTED")

    def _fail_node(self):
        self.slurm.fail_node(
            self._random.choice(list(self.slurm.free)), self._random.choice([10 * MINUTE, DAY])
        )

    def _fail_prolog(self):
        """Where no helper job is in reserve, as under a tight quota, the user has to come back once."""

        def look_back():
            if not self._has_helper():
                self.world.after(HOUR, self._strike, self._wait)

        self.slurm.failing_prologs, self.slurm.on_hold = 1, look_back

    def _has_helper(self):
        jobs = self.slurm.jobs.values()
        held = {job.ref.id for job in jobs if job.is_held}
        return any(
            job.live and not job.spec.elements and held.isdisjoint([job.ref.id, *job.after_any])
            for job in jobs
        )

    def _spoil_node(self):
        """Slurm knows nothing of it. One node stays sound."""
        if len(self.slurm.free) > 1 and not self.simulation.bad_nodes:
            fault = self._random.choice([ErrorType.CONTAINER, ErrorType.COMMAND_FAILED])
            self.simulation.bad_nodes[self._random.choice(list(self.slurm.free))] = fault

    def _restart_controller(self):
        self.slurm.restart(self._random.choice([20, 5 * MINUTE, HOUR]))

    def _lose_state(self):
        """That takes the helper job too, so the user has to come back once."""
        self.slurm.restart(MINUTE, lose_state=True)
        self.world.after(10 * MINUTE, self._strike, self._wait)

    def _fill_quota(self):
        if self.slurm.quota:
            self.slurm.other_jobs += max(0, self.slurm.quota - self.slurm.in_queue)
            self.world.after(self._random.choice([MINUTE, 2 * HOUR]), setattr, self.slurm, "other_jobs", 0)

    def _fill_disk(self):
        files = self.simulation.files
        files.is_full = True
        self.world.after(self._random.choice([10, 4 * MINUTE]), setattr, files, "is_full", False)

    def _look(self):
        self.simulation.status(self._random.choice(LOGIN_NODES))

    def _wait(self):
        self._typed(self.simulation.wait(self._random.choice(LOGIN_NODES)))

    def _cancel(self):
        self.was_cancelled = True
        process = self.simulation.cancel(self._random.choice(LOGIN_NODES))
        self._typed(process, killed_later=False)
        # On a full disk it stops the jobs, and asks to be typed again.
        process.on_exit.append(lambda status: status or self.world.after(HOUR, self._strike, self._wait))
