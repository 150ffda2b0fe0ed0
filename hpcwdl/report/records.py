"""What the records that Python callers get have in common."""

import msgspec
from msgspec import Struct

from hpcwdl.model import Json


class Record(Struct):
    """A record that turns into plain values."""

    def to_dict(self) -> dict[str, Json]:
        """As the commands print it with --json."""
        return dict(msgspec.json.decode(msgspec.json.encode(self)))
