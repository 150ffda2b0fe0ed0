"""Workloads whose time goes into the queue and into how jobs are filled, each with its script by hand.

A workload is a list of stages for each of n samples, and maybe a last step that adds all samples up. Each
step adds 1 to its sample's number, so that a wrong result shows.
"""

import json
from typing import NamedTuple


class Stage(NamedTuple):
    """One step of each sample. The texts are arithmetic that WDL and bash read alike, with the index `i`."""

    seconds: str = "2"
    cpus: int = 1
    mebibytes: str = "512"
    minutes: str = "5"
    gpus: int = 0


class Workload(NamedTuple):
    stages: list[Stage]
    merges: bool = False
    fills_nodes: bool = False  # by hand, with one job that runs xargs


WORKLOADS = {
    "steps": Workload(
        [
            Stage(cpus=2, mebibytes="2000"),
            Stage(cpus=8, mebibytes="8000 + 40 * i"),
            Stage(cpus=4, mebibytes="4000"),
            Stage(mebibytes="1000"),
            Stage(cpus=2, mebibytes="6000"),
        ],
        merges=True,
    ),
    "two-steps": Workload([Stage(), Stage()]),
    "wide": Workload([Stage(seconds="5")], fills_nodes=True),
    "sizes": Workload([Stage(seconds="0", mebibytes="1000 + 6 * i", minutes="10 + i / 20")]),
    "skewed": Workload([Stage(seconds="1 + 29 * (1 - (i % 16 + 15) / 16)"), Stage(seconds="1")], merges=True),
    "gpus": Workload([Stage(seconds="3", gpus=1), Stage(seconds="1")], merges=True),
}


def expected_sum(name, n):
    workload = WORKLOADS[name]
    return sum(range(n)) + n * len(workload.stages) + workload.merges


def sum_in(outputs):
    said = json.loads(outputs)["w.sum"]
    return sum(said) if isinstance(said, list) else said


def document(name):
    workload, lines, number = WORKLOADS[name], [], "i"
    for place, stage in enumerate(workload.stages):
        inputs = ", ".join(f"{key} = {value}" for key, value in stage._asdict().items())
        lines.append(f"call shapes.step as s{place} {{ input: numbers = [{number}], {inputs} }}")
        number = f"s{place}.sum"
    end = f"output {{ Array[Int] sum = {number} }}"
    if workload.merges:
        end = f"call shapes.step as merge {{ input: numbers = {number} }}\noutput {{ Int sum = merge.sum }}"
    head = 'version 1.1\nimport "shapes.wdl"\nworkflow w {\ninput { Int n }\nscatter (i in range(n)) {'
    return "\n".join([head, *lines, "}", end, "}", ""])


def by_hand(name, n, partition):
    """Arrays that are all queued at once, each element after its own sample's last, sized for the largest."""
    workload = WORKLOADS[name]
    lines = [f"for i in $(seq 0 {n - 1}); do echo $i > part.$i; done; i={n - 1}"]
    submit = f"sbatch --parsable --output=/dev/null {f'--partition={partition}' * bool(partition)}"
    for place, stage in enumerate(workload.stages):
        lines.append(
            f"echo 'i=$1; sleep $(({stage.seconds})); echo $(($(< part.$i) + 1)) > part.$i' > s{place}"
        )
        size = f"--cpus-per-task={stage.cpus} --mem=$(({stage.mebibytes})) --time=$(({stage.minutes}))"
        size += f" --gres=gpu:{stage.gpus}" * bool(stage.gpus)
        if workload.fills_nodes:
            job = f"--mem=0 --wrap 'seq 0 {n - 1} | xargs -n 1 -P $SLURM_CPUS_ON_NODE bash s{place}'"
        else:
            job = f"{size} --array=0-{n - 1} --wrap 'bash s{place} $SLURM_ARRAY_TASK_ID'"
        lines.append(f"job=$({submit} ${{job:+--dependency=aftercorr:$job}} {job})")
    total = f's={int(workload.merges)}; for f in part.*; do s=$((s + $(< $f))); done; echo "sum: $s" > sum'
    if workload.merges:
        lines.append(f"echo 'sleep 2; {total}; mv sum result' > merge")
        lines.append(f"{submit} --mem=512 --time=5 --dependency=afterok:$job --wrap 'bash merge' > /dev/null")
        lines.append("until [ -e result ] || [ $SECONDS -gt 3600 ]; do sleep 0.1; done; cat result")
    else:
        lines.append(f'while [ -n "$(squeue --noheader --jobs=$job)" ]; do sleep 0.2; done; {total}; cat sum')
    return "\n".join(lines)
