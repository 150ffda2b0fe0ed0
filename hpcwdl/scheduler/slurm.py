"""Slurm through its command-line programs."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from hpcwdl import log, timing
from hpcwdl.scheduler.cluster import current_user, survey
from hpcwdl.scheduler.commands import Commands
from hpcwdl.scheduler.environment import scrub
from hpcwdl.scheduler.protocol import Cluster, Job, JobRef, JobState, Refused, Unreachable
from hpcwdl.scheduler.records import Record, names, parse_config, parse_records, parse_table
from hpcwdl.scheduler.rights import ACCOUNT_COLUMNS, GRANT_COLUMNS, QOS_COLUMNS, Rights, read_rights
from hpcwdl.scheduler.sbatch import NoJobId, Submitter
from hpcwdl.scheduler.states import SACCT_FORMAT, SQUEUE_FORMAT, latest, parse_rows

_IDS_A_QUERY = 1000


class Slurm(Commands):
    """A `Scheduler` that uses Slurm's command-line programs."""

    def __init__(
        self, env: Mapping[str, str], cluster: str | None = None, reservation: str | None = None
    ) -> None:
        super().__init__(env, cluster)
        self._submitter = Submitter(scrub(env), cluster)
        self._cluster, self._reservation = cluster, reservation
        self._has_accounting = True

    def describe(self) -> Cluster:
        config, user = self._config(), current_user()
        partitions, nodes = _unless_private(self._partitions), _unless_private(self._nodes)
        rights = self._rights(config, user.name)
        return survey(config, partitions or [], nodes, user, rights, self._reserved_nodes())

    def directives(self, job: Job) -> list[str]:
        return self._submitter.directives(job)

    def command(self, job: Job) -> list[str]:
        return self._submitter.command(job)

    def submit(self, job: Job) -> str:
        try:
            return self._submit(job)
        except Refused:
            if not job.avoid_nodes:
                raise
        # The refusal may be due to the excluded nodes, and a suspect node is better than none.
        return self._submit(replace(job, avoid_nodes=()))

    def test(self, job: Job) -> str:
        return self._submitter.test(job)

    def poll(self) -> list[JobState]:
        text = self.ask("squeue", "--me", "--all", "--states=all", "--noheader", f"--Format={SQUEUE_FORMAT}")
        return list(parse_rows(text))

    def recall(self, jobs: Sequence[JobRef], since: float) -> list[JobState]:
        ids = sorted({job.id for job in jobs})
        states: list[JobState] = []
        try:
            for first in range(0, len(ids) if self._has_accounting else 0, _IDS_A_QUERY):
                states += self._history(ids[first : first + _IDS_A_QUERY], since)
        except Unreachable as error:
            # Accounting only adds detail, so a run does not wait for a database that is down.
            self._has_accounting = not any(words in str(error) for words in ("is disabled", "cannot run"))
        return latest(states, set(jobs))

    def jobs_within(self, folder: str) -> list[JobRef]:
        # The name comes last, as it may hold anything.
        text = self.ask("squeue", "--me", "--all", "--states=all", "--noheader", "--format=%F %Z/|%j")
        rows = re.findall(r"^(\d+) (/.*?/)\|(.*)$", text, re.MULTILINE)
        found = (
            JobRef(job, name)
            for job, path, name in rows
            if f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(folder)}/")
        )
        return list(dict.fromkeys(found))

    def is_node_out(self, node: str) -> bool:
        states = self.ask("sinfo", "--all", "--noheader", f"--nodes={node}", "--format=%T")
        return bool(re.search("drain|down|fail", states))

    def has_news(self) -> bool:
        return False

    def _submit(self, job: Job) -> str:
        try:
            return self._submitter.submit(job)
        except NoJobId:  # a site's wrapper may have submitted it, and said so in its own words
            listed = self.ask("squeue", "--me", "--all", "--states=all", f"--name={job.name}", "--format=%F")
            if found := re.search(r"^\d+$", listed, re.MULTILINE):
                return found[0]
            raise

    def _reserved_nodes(self) -> list[str]:
        """The reservation's nodes. Empty where jobs may use other nodes too, or where they cannot be read."""
        if self._reservation:
            with log.tolerating("read the reservation", Unreachable):
                text = self.ask("scontrol", "show", "reservation", self._reservation)
                for record in parse_records(text, "ReservationName"):
                    if "Nodes" in record and not {"FLEX", "ANY_NODES"} & set(names(record, "Flags")):
                        return self.ask("scontrol", "show", "hostnames", record["Nodes"]).split()
        return []

    def _config(self) -> Record:
        return parse_config(self.ask("scontrol", "show", "config"))

    def _partitions(self) -> list[Record]:
        return parse_records(self.ask("scontrol", "--all", "show", "partition"), "PartitionName")

    def _nodes(self) -> list[Record]:
        return parse_records(self.ask("scontrol", "--all", "show", "node"), "NodeName")

    def _history(self, ids: Sequence[str], since: float) -> Iterator[JobState]:
        options = ("--noheader", "--parsable2", "--allocations", "--duplicates", f"--format={SACCT_FORMAT}")
        age = max(0, round(time.time() - since))
        filters: tuple[str, ...] = (
            f"--user={os.getuid()}",
            f"--jobs={','.join(ids)}",
            f"--starttime=now-{age}",
        )
        filters += (f"--clusters={self._cluster}",) if self._cluster else ()
        return parse_rows(self.ask("sacct", *options, *filters, timeout=timing.DATABASE_TIMEOUT))

    def _rights(self, config: Record, user: str) -> Rights:
        if "associations" not in (enforced := config.get("AccountingStorageEnforce", "")):
            return Rights()
        associations: list[Record] = []
        grants: list[Record] = []
        qos: list[Record] = []
        accounts: list[Record] = []
        here = f"cluster={config['ClusterName']}"
        with log.tolerating("read your limits", Unreachable):  # sbatch will tell what stays unknown
            text = self.ask("scontrol", "show", "assoc_mgr", "flags=assoc", f"users={user}")
            associations = parse_records(text, "ClusterName")
            qos = self._table("qos", QOS_COLUMNS)
            grants = self._table("assoc", GRANT_COLUMNS, f"user={user}", here)
            if all("UserName" in record for record in associations):  # PrivateData=usage hides the accounts
                accounts = self._table("assoc", ACCOUNT_COLUMNS, "user=", here)
        return read_rights(user, associations, grants, qos, accounts, any_qos="qos" not in enforced)

    def _table(self, entity: str, columns: Sequence[str], *filters: str) -> list[Record]:
        query = ("show", entity, *filters, f"format={','.join(columns)}")
        text = self.ask("sacctmgr", "--noheader", "--parsable2", *query, timeout=timing.DATABASE_TIMEOUT)
        return parse_table(text, columns)


def _unless_private(read: Callable[[], list[Record]]) -> list[Record] | None:
    """None where PrivateData keeps them from this user."""
    try:
        return read()
    except Unreachable as error:
        if "permission denied" in str(error).lower():
            return None
        raise
