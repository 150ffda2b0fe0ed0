"""The script that counts what a large run asks of a cluster."""

import subprocess
import sys
from pathlib import Path


def test_it_counts_one_look_at_its_allocation_for_each_element():
    script = Path(__file__).parents[2] / "benchmarks/simulate.py"
    said = subprocess.check_output([sys.executable, script, "--shards", "20", "--nodes", "4"], text=True)
    assert "Slurm, scontrol show job: 20; 1.00 a shard" in said
