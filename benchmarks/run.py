#!/usr/bin/env python3
"""Time one workload through hpcwdl and its peers, one after another, on an idle Slurm cluster.

    benchmarks/run.py fan 1000 hpcwdl sbatch
    benchmarks/run.py chain 1 hpcwdl miniwdl --image tools.sif

Run it from a folder that the nodes share. `sbatch` is a hand-written job array; `miniwdl` needs miniwdl-slurm
and --image. RPCs are the controller's count for all users, so they mean most on a cluster of your own.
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
from pathlib import Path

from workloads import BODIES, INNER, WORKFLOW, by_hand, expected_sum

BY_HAND = ("fan", "slow", "chain")


def write_documents(folder, workload, n, image):
    tasks = Path(__file__).with_name("tasks.wdl").read_text()
    (folder / "tasks.wdl").write_text(tasks if image else tasks.replace("docker: image", ""))
    (folder / "inner.wdl").write_text(INNER)
    (folder / "w.wdl").write_text(WORKFLOW.format(body=BODIES[workload]))
    (folder / "inputs.json").write_text(json.dumps({"w.n": n, "w.image": image or ""}))


def command(engine, folder, options):
    workload, n, image = options.workload, options.n, options.image
    runtime_options = ["--userns"] if os.geteuid() == 0 else []
    if engine == "sbatch":
        launcher = ["apptainer", "--silent", "exec", *runtime_options, "--bind", str(folder), str(image)]
        return ["bash", "-ec", by_hand(workload, n, shlex.join(launcher) if image else "")]
    if engine == "hpcwdl":
        write_documents(folder, workload, n, image)
        return [
            "hpcwdl",
            "submit",
            "w.wdl",
            "-i",
            "inputs.json",
            "--dir",
            "run",
            "--executor",
            "slurm",
            "--wait",
        ]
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
    return sum(map(int, re.findall(r"\) count:(\d+)", by_type)))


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
        "rpcs": count_rpcs() - rpcs,
        "inodes": sum(len(folders) + len(files) for _, folders, files in os.walk(folder)),
    }
    sums = re.findall(r'sum"?: (\d+)', (folder / "stdout").read_text())
    figures["right"] = sums == [str(expected_sum(options.workload, options.n))]
    if figures["right"] and not options.keep:
        shutil.rmtree(folder)
        return figures
    return figures | {"folder": str(folder)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=BODIES)
    parser.add_argument("n", type=int, help="scatter width; a multiple of 100 for `nested`")
    parser.add_argument("engines", nargs="+", choices=["hpcwdl", "sbatch", "miniwdl"])
    parser.add_argument(
        "--image", type=os.path.abspath, help="a SIF file with bash, in which every task runs"
    )
    parser.add_argument("--keep", action="store_true", help="keep the run folders")
    options = parser.parse_args()
    if "miniwdl" in options.engines and not options.image:
        parser.error("miniwdl needs --image")
    if "sbatch" in options.engines and options.workload not in BY_HAND:
        parser.error(f"sbatch has only these workloads: {', '.join(BY_HAND)}")
    right = True
    for engine in options.engines:
        figures = measure(engine, options)
        right &= figures["right"]
        print(json.dumps(figures), flush=True)
    return 0 if right else 1


if __name__ == "__main__":
    raise SystemExit(main())
