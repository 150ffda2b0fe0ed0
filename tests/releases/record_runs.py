"""Records a release's run folders: cd tests && python -m releases.record_runs ITS_HPCWDL FOLDER

Each run takes the samples A, B and C. C fails until there is a file `fixed`, and waits while there is `hold`.
Every command adds a line to `trace`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from support.batches import job
from support.cluster import SlurmCluster, until
from support.stored_runs import HOST, INTERPRETER, place_of

GUARD = (
    "echo first {s} >> {place}/trace; if [ {s} = C ]; then "
    "while [ -e {place}/hold ]; do sleep 1; done; [ -e {place}/fixed ] || exit 1; fi"
)
WORKFLOW = """version 1.1
task first {{
  input {{ String s  File text  File shared }}
  command <<< {guard}; cat ~{{text}} ~{{shared}} | tr a-z A-Z > out; touch -d 2026-01-05 out >>>
  output {{ File out = "out" }}
}}
task second {{
  input {{ File text }}
  command <<< echo second $(head -1 ~{{text}}) >> {place}/trace; tr -d '\\n' < ~{{text}} >>>
  output {{ String said = read_string(stdout()) }}
}}
workflow w {{
  input {{ String s  File text  File shared }}
  call first {{ input: s, text, shared }}
  call second {{ input: text = first.out }}
  output {{ String said = second.said }}
}}
"""
SITE = '[limits]\nfilesystem_delay = "0s"\n[defaults]\nmemory = "256M"\n[buckets]\n' + "".join(
    f'{bucket} = "{folder}"\n'
    for bucket, folder in (("in", "in"), ("my-results", "out"), ("my-logs", "logs"))
)


def write_documents(place, kind):
    """Gives the arguments that submit them."""
    (place / "in").mkdir()
    for name in ("A", "B", "C", "shared"):
        (place / "in" / name).write_text(f"{name.lower()}\n")
    (place / "site.toml").write_text(SITE)
    (place / "rows.csv").write_text("s,text\nA,in/A\nB,in/B\nC,in/C\n")
    if kind == "wdl":
        (place / "w.wdl").write_text(WORKFLOW.format(place=place, guard=GUARD.format(s="~{s}", place=place)))
        return ["w.wdl", "shared=in/shared", "--rows", "rows.csv"]
    if kind == "batch":
        command = GUARD.format(s="{% s %}", place=place) + "; cat /in/text /in/shared | tr a-z A-Z > /res/out"
        task = {
            "inputs": [{"url": "{% text %}", "path": "/in/text"}, {"url": "in/shared", "path": "/in/shared"}],
            "executors": [{"command": ["sh", "-c", command]}],
            "outputs": [{"path": "/res/out", "url": "out/{% s %}"}],
        }
        (place / "task.json").write_text(json.dumps(task))
        return ["task.json", "--rows", "rows.csv"]
    jobs = [
        job(
            GUARD.format(s=s, place=place) + "; cat text shared | tr a-z A-Z > out",
            input_files={
                "file:///data1/shell/text": f"s3://in/{s}",
                "file:///data1/shell/shared": "s3://in/shared",
            },
            output_target={"file:///data1/shell/out": s},
        )
        for s in "ABC"
    ]
    (place / "jobs.json").write_text(json.dumps(jobs))
    return ["jobs.json", "--no-container"]


def record(program, cluster, kind, state):
    place = place_of(f"{kind}-{state}")
    place.mkdir()
    env = {**cluster.env, "HOME": str(place / "home")}

    def submit(*arguments, run="run"):
        options = ["--site", "site.toml", "--dir", run]
        subprocess.run([program, "submit", *arguments, *options], cwd=place, env=env, capture_output=True)

    arguments = write_documents(place, kind)
    if state in ("succeeded", "running"):
        (place / "fixed").touch()
    if state == "running":
        (place / "hold").touch()
        submit(*arguments)
        helper = subprocess.check_output(["squeue", "-h", "-o", "%i %j"], env=env, text=True)
        subprocess.run(["scancel", re.search(r"(\d+) helper", helper)[1]], env=env, check=True)
        until(lambda: _journals(place).count('"Finished"') == 2, "A and B to finish")
        until(lambda: "first C" in (place / "trace").read_text(), "C to start")
        time.sleep(3)  # for the idle elements to leave
    elif state == "swapped":  # B gets the result of A
        submit(*arguments, "--wait", run="earlier")
        (place / "rows.csv").write_text("s,text\nB,in/B\nC,in/C\n")
        submit(*arguments, "--wait", "--reuse", "earlier")
    else:
        submit(*arguments, "--wait")
    (place / "trace").unlink()
    shutil.rmtree(place / "home")
    return place


def _journals(place):
    return "".join(path.read_text() for path in place.glob("run/jobs/*/*.journal"))


def without_this_machine(place):
    for info in place.glob("*/run.json"):
        run, times = info.parent, info.stat()
        info.write_text(info.read_text().replace(json.dumps(os.uname().nodename), json.dumps(HOST)))
        os.utime(info, ns=(times.st_atime_ns, times.st_mtime_ns))
        for path in run.glob("state/environment.json"):
            path.write_text("{}")
        for script in run.glob("jobs/*/script.sbatch"):
            script.write_text(re.sub(r"(?s)(?<=\nexec ).*?(?= \\\n    -- )", INTERPRETER, script.read_text()))


def main(program, folder):
    cases = [
        (kind, state) for kind in ("wdl", "batch", "tibanna") for state in ("succeeded", "failed", "running")
    ]
    with SlurmCluster() as cluster:
        for kind, state in [*cases, ("wdl", "swapped")]:
            place = record(program, cluster, kind, state)
            without_this_machine(place)
            archive = Path(folder, f"{kind}-{state}.tar.gz").absolute()
            options = ["--format=posix", "--owner=0", "--group=0", "--numeric-owner", "--exclude=./hold"]
            subprocess.run(["tar", *options, "-czf", archive, "-C", place, "."], check=True)
            cluster.clear()
            shutil.rmtree(place)


if __name__ == "__main__":
    main(*sys.argv[1:])
