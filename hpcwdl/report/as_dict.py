"""`to_dict()`, which every record has that Python callers get."""

import msgspec

from hpcwdl.model import Json


class AsDict:
    """A base for Structs that can be turned into plain values."""

    __slots__ = ()

    def to_dict(self) -> dict[str, Json]:
        """The record as the commands print it in JSON."""
        return dict(msgspec.json.decode(msgspec.json.encode(self)))
