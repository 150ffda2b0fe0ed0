"""The names in a run folder. Paths are plain strings, which are quicker than pathlib's on the hot path."""


class ShardFolder:
    """One attempt of one shard."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.work = f"{path}/work"  # the command's working folder
        self.command = f"{path}/command"
        self.stdout = f"{path}/stdout"
        self.stderr = f"{path}/stderr"
        self.written = f"{path}/written"  # files that expressions write; made when needed
        self.error = f"{path}/error.json"


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = path  # absolute, with links resolved
        self.outputs = f"{path}/outputs.json"
        self.error = f"{path}/error.json"
        self.calls = f"{path}/calls"  # calls/CALL/ holds the folders of that call's shards
        # The front ends fill these, making each when they first need it.
        self.documents = f"{path}/documents"  # copies of what was submitted
        self.downloads = f"{path}/downloads"
        self.written = f"{path}/written"  # files that workflow expressions write, named by content
        self.values = f"{path}/state/values"
        self.cache = f"{path}/state/cache"  # anything here may be lost
