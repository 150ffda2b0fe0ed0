"""Variables whose names the shell, the loader or hpcwdl itself gives a meaning."""

import re
from collections.abc import Collection

from hpcwdl.json_values import texts_in
from hpcwdl.model import Json

# Not every LD_ name, since LD_BLOCK and LD_SCORE are ordinary columns in genetics.
RESERVED = frozenset(
    {
        *("PATH", "HOME", "TMPDIR", "PWD", "OLDPWD", "SHELL", "IFS", "CDPATH", "PS4", "GLOBIGNORE"),
        *("BASH_ENV", "BASHOPTS", "SHELLOPTS", "BASH_XTRACEFD", "POSIXLY_CORRECT", "EXECIGNORE"),
        *("LD_PRELOAD", "LD_LIBRARY_PATH", "LD_AUDIT", "LD_DEBUG", "LD_TRACE_LOADED_OBJECTS", "PYTHONHOME"),
        *("CUDA_VISIBLE_DEVICES", "HPCWDL_CPU", "HPCWDL_MEMORY", "HPCWDL_GPU", "HPCWDL_ATTEMPT"),
    }
)


def is_placed(name: str, template: dict[str, Json]) -> bool:
    return re.search(rf"\{{%\s*{name}\s*%\}}", "\n".join(texts_in(template))) is not None


def withheld(variables: Collection[str], row: Collection[str], template: dict[str, Json]) -> list[str]:
    """The variables that stay out of the environment.

    One that is given to every index and stands in no placeholder can only be meant for the environment.
    """
    return [name for name in RESERVED.intersection(variables) if name in row or is_placed(name, template)]


def is_read_by_command(name: str, template: dict[str, Json]) -> bool:
    """Whether the template has `$NAME`, other than to add to a search path."""
    return re.search(rf"(?<!:)\$(?:{name}\b|\{{{name}\}})(?!:)", "\n".join(texts_in(template))) is not None
