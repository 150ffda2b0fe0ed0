"""Random workflows under random edits: reuse and resubmit give what a fresh run would, and repeat nothing.

Every file has the same size and the same time. REUSE_SEEDS=200 tries more histories.
"""

import hashlib
import os
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.reruns import ONE_TIME

SEEDS = range(int(os.environ.get("REUSE_SEEDS", "4")))
ROUNDS = 4
OUTSIDE = ("reads", "ref", "folder")


@dataclass
class Call:
    """Writes a checksum of its salt and all that it reads."""

    name: str
    sources: list  # (way, what): how it gets an outside file or an earlier call's output
    shared: bool  # it runs once, before the scatter
    salt: int = 0
    memory: int = 100


def md5(text):
    return hashlib.md5(text.encode()).hexdigest() + "\n"


class Study:
    def __init__(self, runs, seed):
        self.runs, self.random = runs, random.Random(seed)
        self.samples, self.calls, self.known = [], [], 0
        for name in ("ref.fa", "ref.fa.fai", "folder/a/x", "folder/b/y"):
            self.write(name)
        for _ in range(3):
            self.add_sample()
        for number in range(self.random.randint(2, 4)):
            self.add_call(number)
        self.final = [call.name for call in self.calls[:-1] if self.random.random() < 0.3] + [
            self.calls[-1].name
        ]

    def write(self, name):
        self.runs.put(f"in/{name}", f"{self.random.getrandbits(32):08x}\n")

    def read(self, name):
        return (self.runs.folder / "in" / name).read_text()

    def add_sample(self):
        self.known += 1
        self.samples.insert(self.random.randint(0, len(self.samples)), f"s{self.known}")
        self.write(f"s{self.known}")

    def add_call(self, number):
        shared = number == 0 and self.random.random() < 0.5
        choices = ["ref", "folder"] if shared else [*OUTSIDE, *(call.name for call in self.calls)]
        chosen = self.random.sample(choices, self.random.randint(1, 2))
        chosen.append(self.calls[-1].name if self.calls else chosen[0] if shared else "reads")
        ways = ("file", "file", "written", "listed", "value")
        sources = [
            (what if what in OUTSIDE else self.random.choice(ways), what) for what in dict.fromkeys(chosen)
        ]
        self.calls.append(Call(f"c{number}", sources, shared))

    def document(self):
        tasks, shared, scattered = [], [], []
        for call in self.calls:
            declared, given, reads = [], [], []
            for number, (way, what) in enumerate(call.sources):
                x = f"~{{x{number}}}"
                kind, expression, read = {
                    "reads": ("File", "reads", f"cat {x}"),
                    "ref": ("File", "ref", f"cat {x} {x}.fai"),
                    "folder": ("Directory", "folder", f"cat {x}/a/x {x}/b/y"),
                    "file": ("File", f"{what}.out", f"cat {x}"),
                    "written": ("File", f"write_lines([{what}.out])", f"xargs cat < {x}"),
                    "listed": ("File", f"{what}.list", f"xargs cat < {x}"),
                    "value": ("String", f"{what}.value", f"echo {x}"),
                }[way]
                declared.append(f"{kind} x{number}")
                given.append(f"x{number} = {expression}")
                reads.append(read)
            tasks.append(f"""task {call.name} {{ input {{ {"  ".join(declared)} }}
              command <<<
                RAN {call.name}; set -eo pipefail; {"FIXED" if call is self.calls[-1] else ":"}
                (set -e; echo {call.name} {call.salt}; {"; ".join(reads)}) | md5sum | cut -c-32 > out
                echo $PWD/out > list; touch -d @{ONE_TIME} out list
              >>>
              runtime {{ memory: "{call.memory} MiB" }}
              output {{ File out = "out"  File list = "list"  String value = read_string("out") }} }}""")
            (shared if call.shared else scattered).append(f"call {call.name} {{ input: {', '.join(given)} }}")
        once = {call.name for call in self.calls if call.shared}
        outputs = [
            f"Array[File] {name}_out = {f'[{name}.out]' if name in once else f'{name}.out'}"
            for name in self.final
        ]
        return f"""version 1.2
            {" ".join(tasks)}
            task gather {{ input {{ Array[File] all }} command <<< RAN gather; cat ~{{sep(" ", all)}} >>>
              output {{ File out = stdout() }} }}
            workflow w {{ input {{ Array[File] samples  File ref  Directory folder }}
              {" ".join(shared)}
              scatter (reads in samples) {{ {" ".join(scattered)} }}
              call gather {{ input: all = {self.calls[-1].name}.out }}
              output {{ {" ".join(outputs)}  Array[File] gathered = [gather.out] }} }}"""

    def fresh(self):
        """What a fresh run gives. Each history starts with one, which checks this model."""
        made = {call.name: [] for call in self.calls}
        for sample in self.samples:
            texts = {"reads": self.read(sample), "ref": self.read("ref.fa") + self.read("ref.fa.fai")}
            texts["folder"] = self.read("folder/a/x") + self.read("folder/b/y")
            for call in self.calls:
                read = "".join(texts[what] for _, what in call.sources)
                texts[call.name] = md5(f"{call.name} {call.salt}\n{read}")
                made[call.name] = [*made[call.name][: 0 if call.shared else None], texts[call.name]]
        return {f"{name}_out": made[name] for name in self.final} | {
            "gathered": ["".join(made[self.calls[-1].name])]
        }

    def submit(self, run, *options, **expected):
        self.runs.put("w.wdl", self.document())
        samples = ";".join(f"in/{sample}" for sample in self.samples)
        self.runs.submit(
            run, "w.wdl", f"samples={samples}", "ref=in/ref.fa", "folder=in/folder", *options, **expected
        )

    def results(self):
        return {name: [Path(path).read_text() for path in paths] for name, paths in self.runs.outputs.items()}

    def change_document(self):
        match self.random.choice(["salt", "memory", "drop", "add", "reorder", "final"]):
            case "salt":
                self.random.choice(self.calls).salt += 1
            case "memory":
                self.random.choice(self.calls).memory += 1
            case "drop" if len(self.samples) > 2:
                del self.samples[self.random.randrange(2)]
            case "add":
                self.add_sample()
            case "final":
                self.final = list(dict.fromkeys([*self.final, self.random.choice(self.calls).name]))
            case _:
                self.random.shuffle(self.samples)

    def change_files(self, run):
        inputs = self.runs.folder / "in"
        made = sorted((self.runs.folder / run).glob("calls/*/*/work/[ol]*"))
        match self.random.choice(
            ["edit", "edit", "swap", "move", "touch", "purge", "purge", "tamper", "clean"]
        ):
            case "edit":
                self.write(self.random.choice([*self.samples, "ref.fa", "ref.fa.fai", "folder/a/x"]))
            case "swap":
                swap(*(inputs / sample for sample in self.random.sample(self.samples, 2)))
            case "move":
                swap(inputs / "folder/a/x", inputs / "folder/b/y")
            case "touch":
                self.random.choice([inputs / self.samples[0], *made]).touch()
            case "purge":
                for path in self.random.sample(made, len(made) // 2):
                    path.unlink()
            case "tamper" if made:
                (path := self.random.choice(made)).unlink()
                self.runs.put(path, md5("tampered"))
            case _:
                self.runs.hpcwdl("clean", run)


def swap(one, other):
    one.rename(spare := one.with_name("spare"))
    other.rename(one)
    spare.rename(other)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_history_of_edits(runs, seed):
    study, run = Study(runs, seed), "run0"
    if seed % 2:
        study.submit(run, check=1)
    runs.fix()
    if not seed % 2:
        study.submit(run)
        assert study.results() == study.fresh()
    for number in range(1, ROUNDS + 1):
        for _ in range(study.random.randint(1, 2)):
            study.change_files(run)
        if study.random.random() < 0.4:
            runs.resubmit(run)
        else:
            study.change_document()
            earlier, run = run, f"run{number}"
            study.submit(run, "--reuse", study.random.choice([earlier, earlier, "all"]))
            if study.random.random() < 0.5:
                shutil.rmtree(runs.folder / earlier)
        assert study.results() == study.fresh()
        runs.resubmit(run)
        assert runs.ran == []
    study.submit("unchanged", "--reuse", run)
    assert (study.results(), runs.ran) == (study.fresh(), [])
