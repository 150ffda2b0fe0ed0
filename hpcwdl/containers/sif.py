"""The one thing we read from an image file. Asking `apptainer sif` costs as much as starting a container."""

import struct

import msgspec

# The fields that we need of the SIF format's header and of each entry in its table of contents.
_HEADER = struct.Struct("<32x10s46xqq")  # magic, number of entries, their offset
_ENTRY = struct.Struct("<4x?12xqq40x128s384x")  # in use, offset, size, name


def recorded_workdir(image_path: str) -> str | None:
    """The WORKDIR of an image that came from Docker or OCI. Sandbox folders keep no record of it."""
    try:
        with open(image_path, "rb") as image:
            magic, count, table = _HEADER.unpack(image.read(_HEADER.size))
            if magic != b"SIF_MAGIC\0":
                return None
            image.seek(table)
            for used, offset, size, name in _ENTRY.iter_unpack(image.read(min(count, 1024) * _ENTRY.size)):
                if used and name.rstrip(b"\0") == b"oci-config.json":
                    image.seek(offset)
                    return str(msgspec.json.decode(image.read(size)).get("WorkingDir") or "") or None
    except (OSError, struct.error, msgspec.DecodeError):
        pass
    return None
