"""Counts the requests that one shard costs an NFS server, by kind, on the emulated cluster.

    cd tests && ../.venv/bin/python -m support.nfs.requests --sizes 50 250

The workflow is a scatter of tiny tasks with one gather, unless --workflow names another with an input `n`.
"""

import argparse
import json
from pathlib import Path

from support.nfs.cluster import NfsCluster

FAN = """version 1.0
workflow fan {
  input { Int n }
  scatter (i in range(n)) { call square { input: i = i } }
  call add { input: parts = square.part }
  output { Int sum = add.sum }
}
task square {
  input { Int i }
  command <<< echo $((~{i} ** 2)) > part.txt >>>
  runtime { memory: "512 MB" }
  output { File part = "part.txt" }
}
task add {
  input { Array[File] parts }
  command <<<
    while read -r part; do ((sum += $(<"$part"))); done < ~{write_lines(parts)}
    echo "$sum"
  >>>
  runtime { memory: "512 MB" }
  output { Int sum = read_int(stdout()) }
}
"""


def requests_of(cluster, workflow, sizes, version="4.2"):
    ada = cluster.login(version=version)
    ada.write("w.wdl", workflow)
    return cluster.requests_per_shard(lambda n: ada(f"hpcwdl submit w.wdl n={n} --dir run{n} --wait"), sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workflow", type=Path)
    parser.add_argument("--sizes", type=int, nargs=2, default=(50, 250))
    parser.add_argument("--version", default="4.2", help="of NFS")
    options = parser.parse_args()
    workflow = options.workflow.read_text() if options.workflow else FAN
    with NfsCluster() as cluster:
        print(json.dumps(requests_of(cluster, workflow, options.sizes, options.version)))


if __name__ == "__main__":
    main()
