"""The fault test, as a user runs it on the emulated cluster's login node: under_faults.py SEED SHARDS"""

import os
import sys
from pathlib import Path

from support.command import Command
from support.faults import run_under_faults
from support.trial import Trial

home = Path.home()
hpcwdl = Command(home, home, os.environ["PATH"])
run_under_faults(hpcwdl, Trial(hpcwdl, home), *map(int, sys.argv[1:]), slowness=5)
