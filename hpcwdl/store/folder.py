"""The names in a run folder. Paths are plain strings, which are quicker than pathlib's on the hot path."""

import os
import re
from zlib import crc32

_FOLDER_WIDTH = 1000
# What `shard_name` gives.
SHARD_NAME = r"[\w.-]+(?:/(?:\d+k/)?\d+(?![\w-]))+(?:\.try\d+)?"


class ShardFolder:
    """The names in the folder of one attempt."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.work = f"{path}/work"  # the command's working folder
        self.inputs = f"{path}/inputs"  # links to its input files, and copies; made when needed
        self.command = f"{path}/command"
        self.stdout = f"{path}/stdout"
        self.stderr = f"{path}/stderr"
        self.written = f"{path}/written"  # files that expressions write; made when needed
        self.error = f"{path}/error.json"
        self.origin = f"{path}/origin"  # names the execution, if that was in another run


class JobFolder:
    """The names in the folder of one array or helper job, which also holds journals and Slurm's logs."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.script = f"{path}/script.sbatch"
        self.command = f"{path}/submitted-with"
        self.manifest = f"{path}/manifest.json"
        # These two tell an element that is just starting to leave at once. The ledger has the job's phase.
        self.trimmed = f"{path}/trimmed"  # hpcwdl is cancelling its pending elements
        self.closed = f"{path}/closed"  # nobody reads its journals any more
        self.failed = f"{path}/failed"  # under NoNewCalls: a shard of it has failed, with no retry left
        self.tally = f"{path}/attendance"  # + for each element that began, and - for each that left
        # If this helper job dies without it, its script requeues the job.
        self.has_successor = f"{path}/relieved"

    def log(self, index: int) -> str:
        return f"{self.path}/{index}.log"

    def journal(self, element: str) -> str:
        return f"{self.path}/{element}.journal"

    def bad_node(self, node: str) -> str:
        """Tells the array's later elements on this node to leave at once."""
        return f"{self.path}/bad-{plain_name(node)}"

    def woken(self, setting: str) -> str:
        """Made by the one element that starts a helper job early, for each `PendingHelper.setting`."""
        return f"{self.path}/woken-{setting}"


class RunFolder:
    """The names in one run's folder."""

    def __init__(self, path: str, *, read_only: bool = False) -> None:
        self.path = path  # absolute, with links resolved unless RunInfo.through_home
        self.read_only = read_only  # then not even its caches are written
        self.info = f"{path}/run.json"
        self.outputs = f"{path}/outputs.json"
        self.error = f"{path}/error.json"
        self.calls = f"{path}/calls"  # calls/CALL/ holds the folders of that call's shards
        self.jobs = f"{path}/jobs"
        self.log = f"{path}/engine.log"
        self.reuse_log = f"{path}/reuse.log"
        self.reused = f"{path}/reused"  # in format 1, what reused shards point to outside their own folders
        # The front ends fill these, making each when they first need it.
        self.downloads = f"{path}/downloads"
        self.written = f"{path}/written"  # files that workflow expressions write, named by content
        self.provenance = f"{path}/provenance"  # see store.notes
        self.submitted_as = f"{self.provenance}/run.json"
        self.shared = f"{path}/shared"  # has a state/ and a documents/ without secrets, for other users
        self.is_shared = read_only and _is_closed(f"{path}/state")  # then those replace the private ones
        self._name_records(self.shared if self.is_shared else path)

    def as_shared(self) -> "RunFolder":
        """The run as other users find it."""
        run = RunFolder(self.path)
        run.read_only = run.is_shared = True
        run._name_records(self.shared)
        return run

    def _name_records(self, parent: str) -> None:
        self.documents = f"{parent}/documents"  # copies of what was submitted
        self.state = f"{parent}/state"
        self.secrets = f"{self.state}/secrets.json"
        self.settings = f"{self.state}/settings.json"
        self.environment = f"{self.state}/environment.json"
        self.ledger = f"{self.state}/ledger"
        self.queues = f"{self.state}/queues"
        self.values = f"{self.state}/values"
        self.local = f"{self.state}/local"
        self.lease = f"{self.state}/lease"
        self.updates = f"{self.state}/bell"  # lists the journals that have been added to
        self.pending_helper = f"{self.state}/sleeper.json"
        self.waiting_work = f"{self.state}/waiting.json"
        # Made by the one element that is about to start an engine.
        self.engine_claim = f"{self.state}/turn-taken"
        self.background_log = f"{self.state}/background.log"
        self.submission = f"{self.state}/submission.json"
        self.seen = f"{self.state}/seen.jsonl"
        self.cleaned = f"{self.state}/cleaned"
        self.cache = f"{self.state}/cache"  # anything here may be lost
        self.snapshot = f"{self.cache}/snapshot"
        self.cluster = f"{self.cache}/cluster.json"
        # Of inputs that many shards share, so that only one computes each.
        self.stamps = f"{self.cache}/stamps"

    def job(self, number: int) -> JobFolder:
        return JobFolder(f"{self.jobs}/{number}")

    def shard(self, name: str) -> ShardFolder:
        return ShardFolder(f"{self.calls}/{name}")

    def earlier_error(self, epoch: int) -> str:
        return f"{self.state}/error-{epoch}.json"

    def earlier_outputs(self, epoch: int) -> str:
        return f"{self.state}/outputs-{epoch}.json"

    def notified(self, epoch: int) -> str:
        """Made by the one process that runs the site's notify command."""
        return f"{self.state}/announced-{epoch}"


def _is_closed(folder: str) -> bool:
    try:
        os.stat(f"{folder}/ledger")
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def plain_name(text: str) -> str:
    """A name that is safe for a folder or a job. Different texts give different names."""
    plain = re.sub(r"[^\w.-]|^[.-]", "_", text, flags=re.ASCII)[-120:]
    return text if plain == text != "" else f"{plain}-{crc32(text.encode(errors='replace')):08x}"


def shard_name(call: str, index: tuple[int, ...], serial: int) -> str:
    """An attempt's place under calls/, such as wf.align/17, wf.align/17.try2 or wf.align/12k/12345."""
    parts = [f"{i // _FOLDER_WIDTH}k/{i}" if i >= _FOLDER_WIDTH else str(i) for i in index or (0,)]
    return "/".join([plain_name(call), *parts]) + (f".try{serial + 1}" if serial else "")
