"""Workloads that are no single WDL scatter: a real pipeline, batches, and many runs at once.

Each function prepares its folder and gives shell text that prints `sum: N`, with N as `expected_sum` has it.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import queue_workloads

_VARIANTS = Path(__file__).parents[1] / "examples/variants"
_PLANTED = 24
_SHARDS_A_RUN = 4
_COUNT_PARTS = 'echo "sum: $(find . -maxdepth 1 -name "part.*" | wc -l)"'


def expected_sum(name, n):
    return {"pipeline": _PLANTED, "runs": n * _SHARDS_A_RUN}.get(name, n)


def _submit(engine, arguments, partition, run="run"):
    submit = f"hpcwdl submit {arguments} --dir {run} --executor slurm" + f" --partition {partition}" * bool(
        partition
    )
    return f"{submit} {'--wait' * (engine == 'hpcwdl')} >&2"


def _until_ended(run="run"):
    return f"until [ -e {run}/outputs.json ] || [ -e {run}/error.json ]; do sleep 0.1; done"


def pipeline(folder, engine, n, partition):
    """examples/variants, with bwa, samtools and bcftools. It ignores n."""
    for name in ("variants.wdl", "inputs.yaml", "make_reads.py"):
        shutil.copy(_VARIANTS / name, folder)
    subprocess.run([sys.executable, "make_reads.py"], cwd=folder, check=True, capture_output=True)
    if engine != "sbatch":
        count = """echo "sum: $(grep -vc '^#' run/calls/variants.merge/0/work/variants.vcf)\""""
        return f"{_submit(engine, 'variants.wdl -i inputs.yaml', partition)}; {_until_ended()}; {count}"
    regions = (folder / "data/reference.fa").read_text().count(">")
    sample = "s=$(echo a b c | cut -d ' ' -f $SLURM_ARRAY_TASK_ID)"
    region = "r=$(sed -n ${SLURM_ARRAY_TASK_ID}p ref.fa.fai | cut -f 1)"
    stages = {
        "": "cp data/reference.fa ref.fa; bwa index ref.fa; samtools faidx ref.fa",
        "--array=1-3 -c 2": f'{sample}; bwa mem -t 2 -R "@RG\\tID:$s\\tSM:$s" ref.fa data/$s.fq > $s.sam',
        "--array=1-3": f"{sample}; samtools sort -o $s.bam $s.sam; samtools index $s.bam",
        f"--array=1-{regions} -c 1": f"{region}; bcftools mpileup -Ou -f ref.fa -r $r ?.bam"
        " | bcftools call -mv -Ob -o $r.bcf",
        "-c 1": "bcftools concat *.bcf -o all.vcf; touch merged",
    }
    lines = []
    for number, (options, text) in enumerate(stages.items()):
        (folder / f"stage{number}").write_text(text)
        sbatch = f"sbatch --parsable --output=/dev/null --mem=512 --time=5 {options}"
        lines.append(f"job=$({sbatch} ${{job:+--dependency=afterok:$job}} --wrap 'bash stage{number}')")
    lines.append("until [ -e merged ] || [ $SECONDS -gt 3600 ]; do sleep 0.1; done")
    return "\n".join([*lines, """echo "sum: $(grep -vc '^#' all.vcf)\""""])


def _wide_by_hand(n, partition):
    return f"({queue_workloads.by_hand('wide', n, partition)}) > /dev/null; {_COUNT_PARTS}"


def tes(folder, engine, n, partition):
    """As `wide`, from a task template."""
    if engine == "sbatch":
        return _wide_by_hand(n, partition)
    executor = {"image": "unused", "command": ["sh", "-c", f"sleep 5; touch {folder}/part.$TASK_INDEX"]}
    template = {"executors": [executor], "resources": {"cpu_cores": 1, "ram_gb": 0.5}}
    (folder / "batch.json").write_text(json.dumps({"template": template, "repeat": n}))
    return f"{_submit(engine, 'batch.json --no-container', partition)}; {_until_ended()}; {_COUNT_PARTS}"


def tibanna(folder, engine, n, partition):
    """As `wide`, from a job description for each shard."""
    if engine == "sbatch":
        return _wide_by_hand(n, partition)
    (folder / "logs").mkdir()
    (folder / "site.toml").write_text('[buckets]\nlogs = "logs"\n')
    for index in range(n):
        args = {
            "app_name": "wide",
            "language": "shell",
            "container_image": "unused",
            "output_S3_bucket": "logs",
        }
        args["command"] = f"sleep 5; touch {folder}/part.{index}"
        config = {"cpu": 1, "mem": 0.5, "log_bucket": "logs"}
        (folder / f"job{index}.json").write_text(json.dumps({"args": args, "config": config}))
    submit = _submit(engine, "job*.json --no-container --site site.toml", partition)
    return f"{submit}; {_until_ended()}; {_COUNT_PARTS}"


def runs(folder, engine, n, partition):
    """n runs of two steps for each of four samples, for a cluster that has a quota of submitted jobs."""
    if engine == "sbatch":
        sbatch = f"sbatch --parsable --output=/dev/null --mem=512 --time=5 --array=1-{_SHARDS_A_RUN}"
        steps = [
            "--wrap 'sleep 2'",
            '--dependency=aftercorr:$job --wrap "sleep 2; touch part.$r.\\$SLURM_JOB_ID"',
        ]
        tries = "; ".join(f"until new=$({sbatch} {step}); do sleep 1; done; job=$new" for step in steps)
        idle = 'while [ -n "$(squeue --me --noheader)" ]; do sleep 0.5; done'
        return f"for r in $(seq {n}); do {tries}; done; {idle}; {_COUNT_PARTS}"
    shutil.copy(Path(__file__).with_name("shapes.wdl"), folder)
    (folder / "w.wdl").write_text(queue_workloads.document("two-steps"))
    submit = _submit(engine, f"w.wdl n={_SHARDS_A_RUN}", partition, "run$r") + " &" * (engine == "hpcwdl")
    count = f'echo "sum: $(($(ls run*/outputs.json | wc -l) * {_SHARDS_A_RUN}))"'
    each = f"for r in $(seq {n}); do"
    return f"{each} {submit}\ndone; {each} {_until_ended('run$r')}; done; {count}"


SCRIPTS = {function.__name__: function for function in (pipeline, tes, tibanna, runs)}
