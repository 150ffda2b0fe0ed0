"""What the records that Python callers get have in common."""

import msgspec

from hpcwdl.model import Json


class AsDict:
    """Lets a record turn into plain values."""

    __slots__ = ()

    def to_dict(self) -> dict[str, Json]:
        """As the commands print it in JSON."""
        return dict(msgspec.json.decode(msgspec.json.encode(self)))
