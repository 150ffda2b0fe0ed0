"""docs/first-run.md, typed into a terminal on real Slurm."""

import re
import shlex
import subprocess

from support.cluster import until
from support.manual import ROOT, blocks
from support.terminal import Terminal

PAGE = ROOT / "docs/first-run.md"
SHOWN_FOLDER = "/scratch/demo"
OTHER_WORK = "other-work"
VARYING = {
    r"\d{8}-\d{6}-[0-9a-f]{4}": "ID",
    r"hpcwdl-[0-9a-f]{8}": "hpcwdl-TOKEN",
    r"(?m)^\d+(?=[_ ])": "JOB",
    r"(?<=for |ter | in )(\d+m ?)?\d+s": "TIME",
    r"(?<=PENDING) +\w+|(?<=Pending:) .*": " REASON",  # Slurm changes its mind within seconds
    r"[━╸╺]+": "BAR",
    r"(?<=\S) +": " ",
}


def comparable(text):
    for pattern, mask in VARYING.items():
        text = re.sub(pattern, mask, text)
    return [line.rstrip() for line in text.splitlines() if OTHER_WORK not in line]


def left_on_screen(written):
    """What a terminal shows once progress has been redrawn and erased."""
    lines = [""]
    for piece in re.split(r"(\n|\x1b\[[\d;?]*[A-Za-z])", written.replace("\r", "")):
        if piece == "\n":
            lines.append("")
        elif piece == "\x1b[1A":
            lines.pop()
        elif piece == "\x1b[2K":
            lines[-1] = ""
        elif not piece.startswith("\x1b"):
            lines[-1] += piece
    return "\n".join(lines)


def type_in(hpcwdl, command):
    """The exit status and the output."""
    if command.startswith("hpcwdl "):
        status, written = Terminal(hpcwdl, *shlex.split(command)[1:]).finish()
    else:
        done = subprocess.run(["bash", "-c", command], cwd=hpcwdl.cwd, env=hpcwdl.env, capture_output=True)
        status, written = done.returncode, (done.stdout + done.stderr).decode()
    return status, comparable(left_on_screen(written).replace(str(hpcwdl.cwd), SHOWN_FOLDER))


def test_the_first_run_goes_as_shown(hpcwdl, slurm, tmp_path):
    hpcwdl.cwd = tmp_path / "demo"
    hpcwdl.cwd.mkdir()
    for block in blocks(PAGE, "wdl", "csv"):
        (hpcwdl.cwd / re.search(r"Save this as\s`(.+)`:\s*\Z", block.before)[1]).write_text(block.text)
    # The page shows a busy cluster, until the reader waits for the run.
    slurm.run("sbatch", "--job-name", OTHER_WORK, "--exclusive", "--nodes=2", "--wrap", "sleep 300")
    until(lambda: slurm.jobs(states="running"), "the cluster to be busy")

    session = "".join(block.text for block in blocks(PAGE, "console"))
    for step in re.split(r"(?m)^\$ ", session)[1:]:
        command, _, shown = step.partition("\n")
        if waits := command.startswith("hpcwdl wait"):
            slurm.run("scancel", "--name", OTHER_WORK)
        assert type_in(hpcwdl, command) == (1 if waits else 0, comparable(shown)), command
    assert (hpcwdl.cwd / "results/lung/count.txt").read_text() == "200\n"
