"""A run of a small scatter whose shards leave a trace of each time they start and end."""

import json
from collections import Counter

from support.cluster import until

SCATTER = """version 1.1
workflow w {{
  input {{ Int n }}
  scatter (i in range(n)) {{
    call t {{ input: i = i }}
    {more}
  }}
  output {{ Array[String] said = {last}.said }}
}}
task t {{
  input {{ Int i }}
  command <<<
    trace={trace}
    echo "start ~{{i}} $SLURM_ARRAY_JOB_ID""_$SLURM_ARRAY_TASK_ID $SLURMD_NODENAME" >> $trace
    until_released() {{ until [ -e $trace.go ]; do sleep 0.1; done; }}
    {command}
    echo "end ~{{i}}" >> $trace
  >>>
  runtime {{ {runtime} }}
  output {{ String said = read_string(stdout()) }}
}}
task after {{
  input {{ String word }}
  command <<< echo "~{{word}}!" >>>
  runtime {{ memory: "300 MiB" }}
  output {{ String said = read_string(stdout()) }}
}}
"""


class Trial:
    def __init__(self, hpcwdl, folder, name="run"):
        self.hpcwdl = hpcwdl
        self.folder = folder
        self.run = folder / name
        self.trace = folder / f"{name}.trace"
        self.document = folder / f"{name}.wdl"

    def write(self, n, command="echo ~{i}", runtime='memory: "256 MiB"', *, chained=False, site=""):
        """The arguments that submit it."""
        more = "call after { input: word = t.said }" if chained else ""
        last = "after" if chained else "t"
        self.document.write_text(
            SCATTER.format(trace=self.trace, command=command, runtime=runtime, more=more, last=last)
        )
        site_file = self.document.with_suffix(".toml")
        site_file.write_text(site)
        return ["submit", self.document, f"n={n}", "--dir", self.run, "--site", site_file]

    def release(self):
        self.trace.with_name(self.trace.name + ".go").touch()

    def events(self):
        return [line.split() for line in self.trace.read_text().splitlines()] if self.trace.exists() else []

    def starts(self):
        return Counter(int(event[1]) for event in self.events() if event[0] == "start")

    def element(self, index):
        """The element and node on which a shard last started."""
        return [event[2:] for event in self.events() if event[:2] == ["start", str(index)]][-1]

    def await_starts(self, count):
        until(lambda: self.starts().total() >= count, f"{count} shards to start")

    def most_at_once(self):
        running = most = 0
        for event in self.events():
            running += 1 if event[0] == "start" else -1
            most = max(most, running)
        return most

    def await_end(self, timeout=150):
        """Without any command of ours, which might move the run on."""
        ended = (self.run / "outputs.json", self.run / "error.json")
        until(lambda: any(path.exists() for path in ended), "the run to end", timeout)

    def said(self):
        return json.loads((self.run / "outputs.json").read_text())["w.said"]

    def errors(self):
        return json.loads((self.run / "error.json").read_text())

    def causes(self):
        return {key: entry["errorType"] for key, entry in self.errors()["tasks"].items()}

    def state(self):
        return json.loads(self.hpcwdl("status", self.run, "--json", check=False).stdout)["state"]

    def scripts(self):
        """Of the arrays, in order."""
        paths = sorted(self.run.glob("jobs/*/script.sbatch"), key=lambda path: int(path.parent.name))
        return [text for path in paths if "--array" in (text := path.read_text())]


def numbers(n, suffix=""):
    return [f"{i}{suffix}" for i in range(n)]
