"""Runs one of hpcwdl's processes and kills it, or stalls it, just before a random operation on the run.

saboteur.py RUN SEED SCRIPT ARGUMENT...
"""

import os
import random
import runpy
import signal
import sys
import time

MOST_STRIKES = int(os.environ.get("MOST_STRIKES", "12"))
STALL_SECONDS = 2
EVENTS = {"open", "os.mkdir", "os.rename", "os.link", "os.remove", "os.listdir", "subprocess.Popen"}

run, seed, *sys.argv = sys.argv[1:]
folder = f"{run}.strikes"
chance = random.Random(f"{seed} {len(os.listdir(folder))} {os.environ.get('SLURM_ARRAY_TASK_ID')}")
countdown = chance.randrange(60)


def strike(event, arguments):
    global countdown
    if event not in EVENTS or not (event == "subprocess.Popen" or f"{run}/" in str(arguments[0])):
        return
    # Polls are so many that nearly every fault would hit one.
    is_read = event == "os.listdir" or (event == "open" and not arguments[2] & os.O_CREAT)
    countdown -= 0.1 if is_read else 1
    if countdown < 0 and len(os.listdir(folder)) < MOST_STRIKES:
        countdown = chance.randrange(60)
        os.mkdir(f"{folder}/{time.time_ns()}")
        if chance.random() < 0.8:
            os.kill(os.getpid(), signal.SIGKILL)
        if os.path.exists(f"{run}/state/lease"):
            os.truncate(f"{run}/state/lease", 0)  # as if the stall were long
        time.sleep(STALL_SECONDS)


sys.addaudithook(strike)
runpy.run_path(sys.argv[0], run_name="__main__")
