#!/usr/bin/env python3
"""Counts what one large run asks of the controller and the filesystem, on the tests' simulated cluster."""

import argparse
import math
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.simulator.simulation import Simulation
from support.simulator.workflow import Command, Workflow
from support.simulator.world import World

from hpcwdl.site.settings import Site


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=30_000)
    parser.add_argument("--seconds", type=int, default=600, help="each shard takes 0.8 to 1.2 times this")
    parser.add_argument("--nodes", type=int, default=2000)
    parser.add_argument("--slots", type=int, default=5, help="shards that a node runs at once")
    parser.add_argument("--wait", action="store_true")
    given = parser.parse_args()

    world, began = World(0), time.process_time()
    workflow = Workflow(
        given.shards,
        1,
        lambda: Command(given.seconds * world.random.uniform(0.8, 1.2)),
        time=4 * given.seconds,
    )
    simulation = Simulation(world, workflow, Site(), lag=3, nodes=given.nodes, slots=given.slots)
    with simulation.installed(real_sleeps=True):
        simulation.submit("login1", wait=given.wait)
        world.run(math.inf, lambda: simulation.run.outputs in simulation.files.nodes)
    if simulation.run.outputs not in simulation.files.nodes:
        sys.exit("the run did not succeed")

    work = sum(command.seconds for command in workflow.commands.values())
    print(f"{world.now:,.0f} s; {work / given.nodes / given.slots:,.0f} s with every slot always busy")
    print(
        f"{len(simulation.slurm.started):,} elements and helper jobs, {len(simulation.files.nodes):,} inodes"
    )
    for title, counts in (("Slurm", simulation.slurm.requests), ("files", simulation.files.operations)):
        for name, count in [*counts.most_common(), ("in all", counts.total())]:
            rates = f"{count / given.shards:.2f} a shard, {count / world.now:.1f} a second"
            print(f"{title}, {name}: {count:,}; {rates}")
    print(f"simulated in {time.process_time() - began:.0f} s of CPU")


if __name__ == "__main__":
    main()
