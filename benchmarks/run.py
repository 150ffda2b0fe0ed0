#!/usr/bin/env python3
"""Time one workload through hpcwdl and its peers, one after another, on a Slurm cluster of your own.

    benchmarks/run.py fan 1000 hpcwdl sbatch xargs
    benchmarks/run.py steps 4 hpcwdl unattended sbatch
    benchmarks/run.py wide 48 hpcwdl sbatch --partition whole
    benchmarks/run.py chain 1 hpcwdl miniwdl --image tools.sif

Run it from a folder that the nodes share. `unattended` is hpcwdl without --wait, and `sbatch` is job arrays
written by hand. `xargs` runs fan's commands here with no Slurm. `miniwdl` needs miniwdl-slurm and --image. To
stand for a busy cluster, set PrologSlurmctld to benchmarks/busy-queue. RPCs and submissions are the
controller's counts for all users.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import queue_workloads
import whole_scripts
from workloads import BODIES, INNER, WORKFLOW, by_hand, expected_sum, with_xargs

BY_HAND = ("fan", "slow", "chain", *queue_workloads.WORKLOADS, *whole_scripts.SCRIPTS)


def write_documents(folder, workload, n, image):
    if workload in queue_workloads.WORKLOADS:
        shutil.copy(Path(__file__).with_name("shapes.wdl"), folder)
        (folder / "w.wdl").write_text(queue_workloads.document(workload))
        (folder / "inputs.json").write_text(json.dumps({"w.n": n}))
        return
    tasks = Path(__file__).with_name("tasks.wdl").read_text()
    (folder / "tasks.wdl").write_text(tasks if image else tasks.replace("docker: image", ""))
    (folder / "inner.wdl").write_text(INNER)
    (folder / "w.wdl").write_text(WORKFLOW.format(body=BODIES[workload]))
    (folder / "inputs.json").write_text(json.dumps({"w.n": n, "w.image": image or ""}))


def command(engine, folder, options):
    workload, n, image = options.workload, options.n, options.image
    runtime_options = ["--userns"] if os.geteuid() == 0 else []
    if workload in whole_scripts.SCRIPTS:
        return ["bash", "-ec", whole_scripts.SCRIPTS[workload](folder, engine, n, options.partition)]
    if engine == "xargs":
        return ["bash", "-ec", with_xargs(n)]
    if engine == "sbatch" and workload in queue_workloads.WORKLOADS:
        return ["bash", "-ec", queue_workloads.by_hand(workload, n, options.partition)]
    if engine == "sbatch":
        launcher = ["apptainer", "--silent", "exec", *runtime_options, "--bind", str(folder), str(image)]
        return ["bash", "-ec", by_hand(workload, n, shlex.join(launcher) if image else "")]
    if engine in ("hpcwdl", "unattended"):
        write_documents(folder, workload, n, image)
        submit = ["hpcwdl", "submit", "w.wdl", "-i", "inputs.json", "--dir", "run", "--executor", "slurm"]
        submit += ["--partition", options.partition] if options.partition else []
        ended = "until [ -e run/outputs.json ] || [ -e run/error.json ]; do sleep 0.1; done"
        unattended = f"{shlex.join(submit)} >&2; {ended}; cat run/outputs.json"
        return [*submit, "--wait"] if engine == "hpcwdl" else ["bash", "-ec", unattended]
    write_documents(folder, workload, n, "tools")
    (folder / "images").mkdir()
    shutil.copy(image, folder / "images/docker___tools.sif")
    (folder / "miniwdl.cfg").write_text(
        "[scheduler]\ncontainer_backend = slurm_singularity\ntask_concurrency = 200\n"
        f"[singularity]\nimage_cache = {folder}/images\n"
        f"run_options = {json.dumps(['--containall', *runtime_options])}\n"
    )
    return ["miniwdl", "run", "w.wdl", "-i", "inputs.json", "--cfg", "miniwdl.cfg", "--dir", "run"]


def count_rpcs():
    by_type = subprocess.check_output(["sdiag"], text=True).partition("by user")[0]
    return Counter({name: int(count) for name, count in re.findall(r"(\w+) +\( *\d+\) count:(\d+)", by_type)})


def is_right(said, workload, n):
    if workload in whole_scripts.SCRIPTS:
        return said.strip() == f"sum: {whole_scripts.expected_sum(workload, n)}"
    if workload not in queue_workloads.WORKLOADS:
        return re.findall(r'sum"?: (\d+)', said) == [str(expected_sum(workload, n))]
    found = f"sum: {queue_workloads.sum_in(said)}" if '"w.sum"' in said else said.strip()
    return found == f"sum: {queue_workloads.expected_sum(workload, n)}"


def measure(engine, options):
    folder = Path(tempfile.mkdtemp(prefix=f"benchmark-{engine}-", dir=Path.cwd()))
    argv = command(engine, folder, options)
    rpcs, started = count_rpcs(), time.monotonic()
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        usage = os.wait4(subprocess.Popen(argv, cwd=folder, stdout=stdout, stderr=stderr).pid, 0)[2]
    figures = {
        "engine": engine,
        "seconds": round(time.monotonic() - started, 1),
        "waiting_cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "waiting_megabytes": round(usage.ru_maxrss * 1024 / 1e6),
        "rpcs": (rpcs := count_rpcs() - rpcs).total(),
        "submissions": rpcs["REQUEST_SUBMIT_BATCH_JOB"],
        "inodes": sum(len(folders) + len(files) for _, folders, files in os.walk(folder)),
    }
    figures["right"] = is_right((folder / "stdout").read_text(), options.workload, options.n)
    if figures["right"] and not options.keep:
        time.sleep(2 * (engine == "unattended"))  # the run tidies up after it has written its outputs
        shutil.rmtree(folder)
        return figures
    return figures | {"folder": str(folder)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=[*BODIES, *queue_workloads.WORKLOADS, *whole_scripts.SCRIPTS])
    parser.add_argument("n", type=int, help="scatter width; a multiple of 100 for `nested`")
    parser.add_argument("engines", nargs="+", choices=["hpcwdl", "unattended", "sbatch", "xargs", "miniwdl"])
    parser.add_argument(
        "--partition",
        help="for `wide`, `tes` and `tibanna` one that hands out whole nodes, and for `gpus` one with GPUs",
    )
    parser.add_argument(
        "--image", type=os.path.abspath, help="a SIF file with bash, in which every task runs"
    )
    parser.add_argument("--keep", action="store_true", help="keep the run folders")
    options = parser.parse_args()
    if "miniwdl" in options.engines and not options.image:
        parser.error("miniwdl needs --image")
    if "sbatch" in options.engines and options.workload not in BY_HAND:
        parser.error(f"sbatch has only these workloads: {', '.join(BY_HAND)}")
    if "xargs" in options.engines and options.workload != "fan":
        parser.error("xargs has only the workload fan")
    right = True
    for engine in options.engines:
        figures = measure(engine, options)
        right &= figures["right"]
        print(json.dumps(figures), flush=True)
    return 0 if right else 1


if __name__ == "__main__":
    raise SystemExit(main())
