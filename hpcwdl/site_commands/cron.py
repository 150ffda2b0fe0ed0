"""`hpcwdl site cron`: a crontab line that starts this very installation."""

import os
import shlex
import sys

from hpcwdl.errors import BadInput

# What a Python from a module may need before any of hpcwdl can run. The rest is kept with each run.
_STARTS_PYTHON = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")
_LONGEST_COMMAND = 990  # characters; Vixie cron's limit is 1,000


def cron_line() -> str:
    values = {name: os.environ.get(name, "") for name in _STARTS_PYTHON}
    values["LD_LIBRARY_PATH"] = _folders_in_use(values["LD_LIBRARY_PATH"])
    settings = [f"{name}={shlex.quote(value)}" for name, value in values.items() if value]
    # From the home folder, Python could take a folder named hpcwdl for the package.
    command = " ".join(["cd / &&", *settings, shlex.quote(sys.executable), "-m hpcwdl resubmit --all"])
    if "\n" in command or len(command) > _LONGEST_COMMAND:
        raise BadInput(
            f"this does not fit on a line of cron; put it in a script, and let cron run that:\n{command}"
        )
    return "*/5 * * * * " + command.replace("%", r"\%")  # to cron, a bare % ends the command


def _folders_in_use(search_path: str) -> str:
    """The folders of a search path that hold a library which is loaded. All of them might not fit."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        loaded = {line[line.index("/") :].rstrip("\n") for line in maps if "/" in line}
    used = []
    for folder in dict.fromkeys(map(os.path.abspath, filter(os.path.isdir, search_path.split(":")))):
        if any(os.path.realpath(entry.path) in loaded for entry in os.scandir(folder) if ".so" in entry.name):
            used.append(folder)
    return ":".join(used)
