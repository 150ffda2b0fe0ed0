"""Real Slurm on loopback, with no cgroups or systemd, for root or an ordinary user.

The nodes claim more than the host has, so wide arrays of light tasks run at once.

partition  nodes   shape
short      c1, c2  16 CPUs and 64,000 MiB each; the default; 30 minutes at most
smt        h1      8 cores of 2 threads, so 3 CPUs become 4; feature avx512
whole      h1      exclusive: every job gets all 16 CPUs
gpu        g1      8 CPUs and 4 placeholder GPUs of type a100
scavenge   c1, c2  preempted by short
"""

import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from support.needs import DEBIAN, lacking, put_tools_on_path, require

NODES = {
    "c1": "CPUs=16 RealMemory=64000",
    "c2": "CPUs=16 RealMemory=64000",
    "h1": "Sockets=1 CoresPerSocket=8 ThreadsPerCore=2 RealMemory=128000 Features=avx512",
    "g1": "CPUs=8 RealMemory=64000 Gres=gpu:a100:4",
}
PARTITIONS = {
    "short": "Nodes=c1,c2 Default=YES MaxTime=30 PriorityTier=2 PreemptMode=OFF",
    "scavenge": "Nodes=c1,c2 MaxTime=INFINITE PriorityTier=1",
    "smt": "Nodes=h1 MaxTime=2-0 PreemptMode=OFF",
    "whole": "Nodes=h1 MaxTime=2-0 OverSubscribe=EXCLUSIVE PreemptMode=OFF",
    "gpu": "Nodes=g1 MaxTime=1-0 PreemptMode=OFF",
}
QUICK_SCHEDULING = "batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1"
SLURM_VARIABLE = re.compile("(SLURM|SBATCH|SQUEUE|SCANCEL|SACCT|SINFO|SCONTROL|SRUN)_")
USER = pwd.getpwuid(os.getuid()).pw_name


def until(condition, what, timeout=60):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value


def loopback_address():
    """Told not to listen everywhere, Slurm's daemons listen where the host's name points."""
    with suppress(OSError):
        if (address := socket.gethostbyname(socket.gethostname())).startswith("127."):
            return address
    return lacking(f"the host name {socket.gethostname()} must resolve to a loopback address for Slurm")


class SlurmCluster:
    """`conf` adds lines to slurm.conf, where the later line wins.

    With `accounting`, sacct works and limits are enforced, and this user has the account `lab`.
    `files` are written beside slurm.conf, such as job_submit.lua. `wrap` gives a node's slurmd a command
    to start under. A cluster `beside` one with accounting is named `far`, and shares its database.
    """

    def __init__(self, conf="", accounting=False, files=None, wrap=None, beside=None):
        put_tools_on_path()  # scripts start clusters too
        programs = ["munged", "slurmctld", "slurmd", "slurmstepd", "sbatch"]
        programs += ["slurmdbd", "mariadbd", "mariadb-install-db", "mariadb"] * accounting
        self._programs = {name: require(name, "this test runs on real Slurm") for name in programs}
        # Slurm that was only unpacked would look for its plugins under /usr.
        plugins = next(DEBIAN.glob("usr/lib/*/slurm-wlm"), None)
        self._plugin_setting = {"PluginDir": plugins} if plugins else {}
        self._address = loopback_address()
        self._extra_conf = conf
        self._files, self._wrap, self._beside = files or {}, wrap or {}, beside
        self._daemons = {}
        self._reservations = ExitStack()
        self.accounting = accounting
        # Not under pytest's folders: sockets need short paths, and other users must get in.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        self.folder.chmod(0o755)
        self.conf = self.folder / "slurm.conf"
        self.env = {name: value for name, value in os.environ.items() if not SLURM_VARIABLE.match(name)}
        self.env["SLURM_CONF"] = str(self.conf)

    def __enter__(self):
        try:
            self._start()
        except BaseException as error:
            logs = "\n".join(f"{log.name}: {log.read_text()[-1500:]}" for log in self.folder.glob("*.log"))
            self._stop()
            raise RuntimeError(f"Slurm did not start\n{logs}") from error
        return self

    def __exit__(self, *_):
        try:
            self.clear()
        finally:
            self._stop()

    def run(self, *argv, check=True, input=None):
        """A Slurm command's standard output."""
        argv = [str(word) for word in argv]
        done = subprocess.run(
            argv, env=self.env, cwd=self.folder, input=input, capture_output=True, text=True, timeout=120
        )
        assert not (check and done.returncode), f"{argv}: {done.stderr}{done.stdout}"
        return done.stdout

    @property
    def release(self):
        """Such as (24, 11)."""
        return tuple(map(int, re.search(r"(\d+)\.(\d+)", self.run("sbatch", "-V")).groups()))

    def jobs(self, fields="%i", states="pending,running,suspended,completing"):
        """A line for each element."""
        return self.run("squeue", "-h", "-a", "-r", "-t", states, "-o", fields).splitlines()

    def clear(self):
        """Leave the cluster as a test expects to find it: answering, idle and with all nodes up."""
        if "slurmctld" not in self._daemons:
            self.start_controller()
        until(self._cancel_all, "jobs to end")
        if down := self.run("sinfo", "-h", "-N", "-t", "down,drain", "-o", "%N").split():
            self.run("scontrol", "update", f"NodeName={','.join(set(down))}", "State=RESUME", check=False)
            self._await_nodes()

    def start_controller(self, wipe=False):
        """`wipe` forgets every job, so that ids start again."""
        if wipe:
            shutil.rmtree(self.folder / "state")
        (self.folder / "state").mkdir(exist_ok=True)
        self._launch("slurmctld", "-D")
        daemon = self._daemons["slurmctld"]
        until(lambda: daemon.poll() or "UP" in self.run("scontrol", "ping", check=False), "slurmctld")
        assert not daemon.returncode, "slurmctld exited"

    def stop_controller(self):
        self._end("slurmctld")

    def wipe(self):
        """Lose the controller's state, and with it the running jobs."""
        self.stop_controller()
        self._stop_nodes()
        self.start_controller(wipe=True)
        self._start_nodes()

    @contextmanager
    def paused(self):
        """The controller accepts connections, and answers them only afterwards."""
        self._daemons["slurmctld"].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._daemons["slurmctld"].send_signal(signal.SIGCONT)

    def add_user(self, name=USER, account="lab", **limits):
        """Give a user a default account, and limits such as MaxSubmitJobs=4; -1 lifts one."""
        self.run("sacctmgr", "-i", "add", "user", name, f"account={account}", check=False)
        for key, value in {"DefaultAccount": account, **limits}.items():
            self.run("sacctmgr", "-i", "modify", "user", name, "set", f"{key}={value}", check=False)
        query = ("scontrol", "show", "assoc_mgr", "flags=assoc,users", f"users={name}")
        wanted = [f"{key}={value}(" for key, value in limits.items() if key.endswith("Jobs") and value >= 0]
        wanted += [f"Account={account} UserName={name}(", f"DefAccount={account}"]
        until(lambda: all(text in self.run(*query) for text in wanted), "the controller to hear of it")

    def _start(self):
        self._ports = {name: self._reserve_port() for name in ("slurmctld", "slurmdbd", *NODES)}
        self._write_conf()
        if not self._beside:
            self._start_munge()
        if self.accounting:
            self._start_accounting()
        self.start_controller()
        self._start_nodes()
        if self.accounting:
            self.run("sacctmgr", "-i", "add", "account", "lab")
            self.add_user()

    def _stop(self):
        self._stop_nodes()
        for name in reversed(list(self._daemons)):
            self._end(name)
        self._reservations.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _reserve_port(self):
        """A bound socket that never listens keeps others off the port, yet lets a daemon reuse it."""
        holder = self._reservations.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((self._address, 0))
        return holder.getsockname()[1]

    def _write_conf(self):
        folder, ports, main = self.folder, self._ports, self._beside or self
        settings = {
            "ClusterName": "far" if self._beside else "lab",
            "SlurmctldHost": f"{socket.gethostname().split('.')[0]}({self._address})",
            "SlurmctldPort": ports["slurmctld"],
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "SlurmUser": USER,
            "SlurmdUser": USER,
            "AuthInfo": f"socket={main.folder}/munge.sock",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool-%n",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "slurmd-%n.pid",
            "SlurmdParameters": "config_overrides",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MpiDefault": "none",
            "MailProg": shutil.which("true"),
            "JobAcctGatherType": "jobacct_gather/linux",
            "JobAcctGatherFrequency": "task=1",
            "JobAcctGatherParams": "OverMemoryKill",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core_Memory",
            "SchedulerParameters": QUICK_SCHEDULING,
            "DefMemPerCPU": 1000,
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "ReturnToService": 2,
            "KillWait": 5,
            "GresTypes": "gpu",
            **self._plugin_setting,
        }
        if main.accounting:
            settings |= {
                "AccountingStorageType": "accounting_storage/slurmdbd",
                "AccountingStorageHost": self._address,
                "AccountingStoragePort": main._ports["slurmdbd"],
                "AccountingStoragePass": main.folder / "munge.sock",
                "AccountingStorageEnforce": "associations,limits,qos",
                "AccountingStorageTRES": "gres/gpu",
            }
        lines = [f"{key}={value}" for key, value in settings.items()]
        host = f"NodeHostname=localhost NodeAddr={self._address}"
        lines += [f"NodeName={name} {host} Port={ports[name]} {shape}" for name, shape in NODES.items()]
        lines += [f"PartitionName={name} {rules}" for name, rules in PARTITIONS.items()]
        self.conf.write_text("\n".join([*lines, self._extra_conf, ""]))
        for name, text in self._files.items():
            (folder / name).write_text(text)
        for index in range(4):
            (folder / f"gpu{index}").symlink_to(os.devnull)
        (folder / "gres.conf").write_text(f"NodeName=g1 Name=gpu Type=a100 File={folder}/gpu[0-3]\n")
        if self.release >= (23, 2):
            (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")

    def _start_munge(self):
        key = self.folder / "munge.key"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={self.folder}/munge.{suffix}" for option, suffix in files.items()]
        self._launch("munged", "--foreground", "--force", *options)
        until((self.folder / "munge.sock").exists, "munged")

    def _start_accounting(self):
        folder = self.folder
        database_socket = self.env["MYSQL_UNIX_PORT"] = str(folder / "mariadb.sock")
        options = ["--no-defaults", f"--user={USER}", f"--datadir={folder}/mariadb", f"--tmpdir={folder}"]
        options += [f"--basedir={Path(self._programs['mariadbd']).resolve().parents[1]}"]
        options += ["--innodb-flush-log-at-trx-commit=0", "--innodb-log-file-size=16M"]
        self.run(self._programs["mariadb-install-db"], *options, "--skip-test-db")
        options += ["--skip-networking", f"--socket={database_socket}", "--loose-innodb-snapshot-isolation=0"]
        self._launch("mariadbd", *options)
        # With MariaDB 11.8's client library, slurmdbd dies if it has to create the database itself.
        create = ("mariadb", "--no-defaults", f"--socket={database_socket}", f"--user={USER}", "-e")
        statement = "create database if not exists slurm_acct_db; select 1"
        until(lambda: self.run(*create, statement, check=False), "MariaDB")
        settings = {
            "DbdHost": "localhost",
            "DbdPort": self._ports["slurmdbd"],
            "CommunicationParameters": "NoInAddrAny",
            "SlurmUser": USER,
            "AuthInfo": f"socket={folder}/munge.sock",
            "PidFile": folder / "slurmdbd.pid",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": "localhost",
            "StorageUser": USER,
            **self._plugin_setting,
        }
        (folder / "slurmdbd.conf").touch(0o600)
        (folder / "slurmdbd.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        self._launch("slurmdbd", "-D")
        until(lambda: self.run("sacctmgr", "list", "cluster", check=False), "slurmdbd")

    def _start_nodes(self):
        for node in NODES:
            self._launch("slurmd", "-D", "-N", node, "-d", self._programs["slurmstepd"], name=node)
        self._await_nodes()

    def _stop_nodes(self):
        for node in NODES.keys() & self._daemons.keys():
            self._daemons[node].terminate()
        for node in NODES:
            self._end(node)
            # A step's daemon outlives slurmd. Each holds a socket in its node's spool folder.
            spool = str(self.folder / f"spool-{node}")
            for connection in psutil.net_connections("unix") if os.path.exists(spool) else ():
                if connection.pid and connection.laddr.startswith(spool + "/"):
                    kill_tree(connection.pid)
            shutil.rmtree(spool, ignore_errors=True)

    def _await_nodes(self):
        query = ("sinfo", "-h", "-N", "-r", "-t", "idle,mixed,allocated", "-o", "%N")
        until(lambda: set(self.run(*query, check=False).split()) >= NODES.keys(), "the nodes")

    def _cancel_all(self):
        if arrays := set(self.jobs("%F")):
            self.run("scancel", "--quiet", *arrays, check=False)
        return not arrays

    def _launch(self, program, *options, name=None):
        name = name or program
        with open(self.folder / f"{name}.log", "ab") as log:
            self._daemons[name] = subprocess.Popen(
                [*self._wrap.get(name, ()), self._programs[program], *options],
                env=self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _end(self, name):
        if daemon := self._daemons.pop(name, None):
            daemon.terminate()
            try:
                daemon.wait(20)
            except subprocess.TimeoutExpired:
                kill_tree(daemon.pid)
                daemon.wait()


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
