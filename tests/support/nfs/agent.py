"""Runs inside the emulated machine: carries out the commands that arrive on its port, and answers there."""

import glob
import json
import os
import subprocess
import threading
import time
from tempfile import TemporaryFile

ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin", "LANG": "C.UTF-8"}


def answer(*fields):
    with answering:
        answers.write(json.dumps(fields).encode() + b"\n")
        answers.flush()


def carry_out(number, argv, stdin):
    # Files, since a daemon that the command starts would keep pipes open.
    with TemporaryFile(dir="/") as out, TemporaryFile(dir="/") as err:
        done = subprocess.run(
            ["env", *argv], input=stdin.encode("latin-1"), stdout=out, stderr=err, env=ENVIRONMENT
        )
        said = [os.pread(file.fileno(), 1 << 24, 0).decode(errors="replace") for file in (out, err)]
    answer(number, argv, done.returncode, *said)


while not (ports := glob.glob("/dev/vport*")):
    time.sleep(0.1)
port = os.open(ports[0], os.O_RDWR)
answering = threading.Lock()
with open(port, "rb") as orders, open(port, "wb", closefd=False) as answers:
    answer(0, [], 0)
    for line in orders:
        threading.Thread(target=carry_out, args=json.loads(line), daemon=True).start()
