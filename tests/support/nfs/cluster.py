"""A cluster with real NFS, real cgroups, several hosts and ordinary users, inside one emulated machine.

hosts       server (NFS and the controller), login, n1, n2, n3. Each has its own NFS client, caches and /tmp
users       ada and bob, both in the group lab; the server squashes root
partitions  main, the default: n1 and n2, with 2 CPUs and 4,000 MiB. whole, exclusive: n3, with 600 MiB

Programs are 10 to 20 times slower there, so it shows behaviour and counts requests, but times nothing.
"""

import compileall
import re
import shutil
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path, PurePosixPath

from support.cluster import QUICK_SCHEDULING
from support.command import SCRIPTS
from support.needs import require
from support.nfs.machine import CHECKOUT, HERE, KERNEL, Machine

NODES = ("n1", "n2", "n3")
CLIENTS = ("login", *NODES)
USERS = {"ada": 5001, "bob": 5002}
PATIENCE = 900  # seconds, for any one command
PROGRAMS = {
    "rpc.nfsd": "nfs-kernel-server",
    "ip": "iproute2",
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "munged": "munge",
}
# The file server has an address apart from the controller's, so that it can fall silent alone.
ADDRESSES = {name: f"192.0.2.{number}" for number, name in enumerate(("server", "files", *CLIENTS), 1)}
ETC = {
    "hosts": "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in ADDRESSES.items()),
    "resolv.conf": "",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "group": f"root:x:0:\nnogroup:x:65534:\nlab:x:5000:{','.join(USERS)}\n",
    "passwd": "root:x:0:0::/:/bin/bash\n_rpc:x:100:65534::/:/bin/false\nnobody:x:65534:65534::/:/bin/false\n"
    + "".join(f"{user}:x:{number}:5000::/home/{user}:/bin/bash\n" for user, number in USERS.items()),
    "slurm/cgroup.conf": """
CgroupPlugin=cgroup/v2
IgnoreSystemd=yes
ConstrainRAMSpace=yes
ConstrainSwapSpace=yes
""",
    "slurm/slurm.conf": f"""
ClusterName=emulated
SlurmctldHost=server
SlurmUser=root
StateSaveLocation=/var/spool/controller
SlurmctldLogFile=/var/log/slurmctld.log
SlurmdSpoolDir=/var/spool/%n
SlurmdLogFile=/var/log/%n.log
SlurmdPidFile=/run/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
JobAcctGatherType=jobacct_gather/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters={QUICK_SCHEDULING}
MpiDefault=none
DefMemPerCPU=250
MessageTimeout=60
BatchStartTimeout=180
ReturnToService=2
NodeName=n1,n2 CPUs=2 RealMemory=4000
NodeName=n3 CPUs=2 RealMemory=600
PartitionName=main Nodes=n1,n2 MaxTime=1-0 Default=YES
PartitionName=whole Nodes=n3 MaxTime=1-0 OverSubscribe=EXCLUSIVE
""",
}


class NfsCluster:
    """Use it in a `with` block."""

    def __init__(self):
        for program, package in PROGRAMS.items():
            require(program, f"it is in Debian's {package}", path="/usr/sbin:/usr/bin")
        apptainer = shutil.which("apptainer")
        tools = [Path(apptainer).resolve().parents[1]] if apptainer else []
        self.path = ":".join([str(SCRIPTS), "/usr/bin", *(f"{prefix}/bin" for prefix in tools)])
        # Inodes of 128 bytes have no room for fractions of a second.
        self.machine = Machine([("-I", "256"), ("-I", "128")], tools)
        self._mounted = set()
        self._numbers = count()
        self._homes = []  # on the server, since the last `clear`

    def __enter__(self):
        for folder in ("hpcwdl", "tests/support"):  # nothing can be cached from inside
            assert compileall.compile_dir(CHECKOUT / folder, quiet=1)
        with ExitStack() as stack:
            stack.enter_context(self.machine)
            self.as_root("mkdir /etc/slurm")
            for name, text in ETC.items():
                self.as_root(f"cat >/etc/{name}", stdin=text.encode())
            checked(self.machine.start(["bash", HERE / "hosts.sh", KERNEL, *CLIENTS]))
            self.as_root(f'until [ "$(sinfo -h -N -t idle | wc -l)" = {len(NODES)} ]; do sleep 0.5; done')
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self, argv, host, stdin=b""):
        """Starts a command as root on a host. The future gives a CompletedProcess."""
        enter = ["sh", "-c", 'read -r pid <"$0"; exec nsenter -t "$pid" -n -u -m "$@"', f"/run/hosts/{host}"]
        return self.machine.start([*enter * (host != "server"), *argv], stdin)

    def as_root(self, script, host="server", stdin=b""):
        """What a script prints."""
        return checked(self.start(["bash", "-ec", script], host, stdin)).stdout

    def login(self, user="ada", *, version="4.2", whole_seconds=False, long_caches=False):
        """A user on the login node, in a new home. With `long_caches` that node trusts its caches an hour."""
        disk = "coarse" if whole_seconds else "fine"
        mount = f"/nfs/{disk}-{version}{'-cached' * long_caches}"
        source = f"/export/{disk}" if version == "3" else f"/{disk}"
        for host in CLIENTS if mount not in self._mounted else ():
            options = f"vers={version}" + ",nolock" * (version == "3")
            options += ",actimeo=3600" * (long_caches and host == "login")
            self.as_root(
                f"mkdir -p {mount}; mount -t nfs -o {options},nosharecache files:{source} {mount}", host
            )
        self._mounted.add(mount)
        name = f"{user}-{next(self._numbers)}"
        self.as_root(f"install -d -o {user} -g lab /export/{disk}/{name}")
        self._homes.append(f"/export/{disk}/{name}")
        return User(self, user, PurePosixPath(mount, name))

    def clear(self):
        """Ends every job and every process of the users, and prints the logs of their runs."""
        for home in self._homes:
            print(self.as_root(f"tail -v -n 200 {home}/run*/engine.log || true"))
        self._homes = []
        self.as_root(
            f"for user in {' '.join(USERS)}; do setpriv --reuid $user bash -c 'kill -9 -1' || true; done\n"
            'while jobs=$(squeue -h -o %F) && [ -n "$jobs" ]; do scancel $jobs || true; sleep 1; done'
        )

    def await_idle(self):
        self.as_root('while [ -n "$(squeue -h)" ]; do sleep 3; done')

    @contextmanager
    def server_paused(self):
        """The file server neither hears nor answers. The clients wait for it, as on any hard mount."""
        self.as_root(f"ip address delete {ADDRESSES['files']}/32 dev lan")
        try:
            yield
        finally:
            self.as_root(f"ip address add {ADDRESSES['files']}/32 dev lan")

    def requests(self):
        """So far: `total` as the server has counted them, and each kind as the clients have."""
        script = "cat /proc/net/rpc/nfsd; for host in /run/hosts/*; do cat /proc/$(<$host)/mountstats; done"
        text = self.as_root(script)
        counts = Counter(total=int(re.search(r"^rpc (\d+)", text, re.MULTILINE)[1]))
        for kind, number in re.findall(r"^\s+([A-Z_]+): (\d+)", text, re.MULTILINE):
            counts[kind] += int(number)
        return counts

    def requests_per_shard(self, run, sizes=(50, 250)):
        """By kind, from the difference between `run(size)` at two sizes. A run's fixed cost drops out."""
        used = []
        for size in sizes:
            before = self.requests()
            run(size)
            self.await_idle()
            used.append(self.requests() - before)
        used[1].subtract(used[0])
        each = {kind: round(number / (sizes[1] - sizes[0]), 1) for kind, number in used[1].most_common()}
        return {kind: number for kind, number in each.items() if number}


class User:
    """Runs shell commands as one user, in that user's home."""

    def __init__(self, cluster, name, home):
        self.cluster = cluster
        self.name = name
        self.home = home

    def start(self, script, host="login", stdin=b""):
        """The future gives a CompletedProcess."""
        become = ["setpriv", "--reuid", self.name, "--regid", "lab", "--init-groups"]
        variables = [f"HOME={self.home}", f"USER={self.name}", f"PATH={self.cluster.path}"]
        argv = [*become, "env", *variables, "bash", "-ec", f"cd; {script}"]
        return self.cluster.start(argv, host, stdin)

    def __call__(self, script, host="login", check=0):
        """`check` is the exit status to insist on, or None."""
        return checked(self.start(script, host), check)

    def write(self, name, content):
        checked(self.start(f"cat >{name}", stdin=content.encode() if isinstance(content, str) else content))

    def read(self, name):
        """From the server's own disk, so that no client's cache is used or changed."""
        disk = self.home.parent.name.partition("-")[0]
        return self.cluster.as_root(f"cd /export/{disk}/{self.home.name}; cat {name}")

    def await_file(self, *names):
        """Until one of them is on the server's disk."""
        deadline = time.monotonic() + PATIENCE
        while not self.read(f"{' '.join(names)} 2>/dev/null || true"):
            assert time.monotonic() < deadline, f"gave up waiting for {' or '.join(names)}"
            time.sleep(3)

    def python(self, *arguments):
        """The command that runs this Python, with the tests' own modules at hand."""
        return " ".join(map(str, [f"PYTHONPATH={CHECKOUT}/tests", sys.executable, *arguments]))


def checked(future, status=0):
    done = future.result(PATIENCE)
    assert status in (None, done.returncode), (
        f"{done.args[-1]} exited with {done.returncode}\n{done.stderr}\n{done.stdout}"
    )
    return done
