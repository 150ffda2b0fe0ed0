"""The limit on how deeply a JSON or YAML document may nest."""

from hpcwdl.errors import BadInput
from hpcwdl.model import Json

MAX_DEPTH = 100


def too_deep(source: object) -> BadInput:
    return BadInput(f"{source}: is nested deeper than the limit of {MAX_DEPTH} levels")


def check_depth(value: Json, source: object) -> None:
    level: list[Json] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            item
            for parent in level
            for item in (parent.values() if isinstance(parent, dict) else parent)
            if type(item) is dict or type(item) is list
        ]
        if not level:
            return
    raise too_deep(source)
