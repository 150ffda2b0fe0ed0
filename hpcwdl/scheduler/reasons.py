"""Slurm's pending reasons in plain words. The first pattern that matches wins."""

import re
from functools import lru_cache

HELD = "JobHoldMaxRequeue|.*requeued.held"
LACKS_NODES = "ReqNodeNotAvail|NodeDown|Nodes required"
_NEVER_CLEARS = {
    "DependencyNeverSatisfied": "it depends on a job that cannot end as required",
    "ReservationDeleted": "its reservation has ended",
    HELD: "Slurm could not start it and has put it on hold",
}
# A job in several partitions shows the reason of just one, and may yet start in another.
_NEVER_CLEARS_THERE = {
    "PartitionTimeLimit": "it asks for more time than the partition allows",
    "PartitionConfig": "it asks for more time or resources than the partition allows",
    "PartitionNodeLimit|BadConstraints": "no node of the partition can hold it",
    "MaxMemPerLimit": "it asks for more memory than the partition allows",
    "(QOS|Assoc)MaxWall": "it asks for more time than the account or QOS allows a job",
    r"(QOS|Assoc)Max\w+Per(Job|Node)": "it asks for more than the account or QOS allows a job",
    "QOSMin": "it asks for less than the QOS demands of a job",
    "AccountNotAllowed|Job's.account.not": "the partition does not admit its account",
    "QOSNotAllowed|InvalidQOS|Job's.QOS.not": "it may not use its QOS there",
}
_CLEARS = {
    "None$|$": "the scheduler has not looked at it yet",
    "Priority": "other jobs are ahead in the queue",
    "Resources": "the nodes are busy",
    "Dependency": "another job must end first",
    "BeginTime": "its start time has not come",
    "JobArrayTaskLimit": "as many shards are running as --max-parallel allows",
    "JobHeldUser": "it is on hold until you run scontrol release",
    "JobHeldAdmin": "an administrator has put it on hold",
    "Partition(Down|Inactive)": "the partition is not starting jobs",
    ".*[Rr]eserved for maintenance": "it would run into planned maintenance",
    LACKS_NODES: "the nodes it needs are down, drained or reserved",
    "Reservation": "its reservation is not available yet",
    "Licenses": "a licence is in use",
    "Prolog|Cleaning": "a node is being made ready",
    r"(QOS|Assoc)?(Max|Grp)Jobs|(QOS|Association)JobLimit": "as many jobs are running as your quota allows",
    r"(QOS|Assoc)Grp\w*(Minutes|Wall)|QOSUsage": "the account or QOS has too little computing time left",
    r"QOS|Assoc|Max\w+PerAccount": "running jobs have used up your quota",
}


@lru_cache(maxsize=256)
def explain(reason: str, *, several_partitions: bool = False) -> tuple[str, bool]:
    """The reason in words, with Slurm's name for it, and whether the job will pend for ever."""
    for table in (_NEVER_CLEARS, _NEVER_CLEARS_THERE, _CLEARS):
        for pattern, words in table.items():
            if re.match(pattern, reason):
                if table is _NEVER_CLEARS_THERE and several_partitions:
                    return f"one of its partitions cannot take it, and the others are busy ({reason})", False
                return words if reason in ("", "None") else f"{words} ({reason})", table is not _CLEARS
    return f"Slurm says {reason}", False
