"""Reading an image's settings from its SIF file. `apptainer sif` takes as long as starting a container."""

import struct

import msgspec

# The fields that we need of the SIF format's header and of each entry in its table of contents.
_HEADER = struct.Struct("<32x10s46xqq")  # magic, number of entries, their offset
_ENTRY = struct.Struct("<4x?12xqq40x128s384x")  # in use, offset, size, name


class ImageConfig(msgspec.Struct, rename="pascal"):
    """What a Dockerfile set."""

    working_dir: str | None = None
    user: str | None = None
    env: list[str] | None = None

    def home_and_user(self) -> tuple[str, str]:
        """The image's HOME and USER. Empty where it sets none, or the user is root."""
        homes = [entry.removeprefix("HOME=") for entry in self.env or () if entry.startswith("HOME=")]
        user = (self.user or "").partition(":")[0]
        return homes[-1] if homes else "", "" if user in ("0", "root") else user


def recorded_config(image_path: str) -> ImageConfig:
    """The settings of an image that came from Docker or OCI. Other images and sandboxes have none."""
    try:
        with open(image_path, "rb") as image:
            magic, count, table = _HEADER.unpack(image.read(_HEADER.size))
            if magic != b"SIF_MAGIC\0":
                return ImageConfig()
            image.seek(table)
            for used, offset, size, name in _ENTRY.iter_unpack(image.read(min(count, 1024) * _ENTRY.size)):
                if used and name.rstrip(b"\0") == b"oci-config.json":
                    image.seek(offset)
                    return msgspec.json.decode(image.read(size), type=ImageConfig)
    except (OSError, struct.error, msgspec.DecodeError):
        pass
    return ImageConfig()
