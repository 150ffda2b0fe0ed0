"""Parses the output of scontrol and sacctmgr into records under Slurm's own field names."""

import re
from collections.abc import Mapping, Sequence

Record = Mapping[str, str]

_UNSET = {"(null)", "N/A", "NONE", "UNLIMITED", "INFINITE"}
# The names of groups may hold spaces, as those from Active Directory do.
_FIELD = re.compile(r"(?<!\S)(\w+)=((?<=AllowGroups=).*?(?= \w+=| *$)|\S*)", re.MULTILINE)


def parse_records(text: str, first_field: str) -> list[Record]:
    """Unset fields are left out. A name's first value wins, since free text comes late and is not quoted."""
    return [
        {name: value for name, value in dict(reversed(_FIELD.findall(block))).items() if _is_set(value)}
        for block in re.split(rf"^(?={first_field}=)", text, flags=re.MULTILINE)[1:]
    ]


def parse_config(text: str) -> Record:
    lines = re.findall(r"^(\w+) *= (.*?) *$", text, re.MULTILINE)
    return {name: value for name, value in lines if _is_set(value)}


def parse_table(text: str, columns: Sequence[str]) -> list[Record]:
    rows = (zip(columns, line.split("|"), strict=False) for line in text.splitlines())
    return [{name: value for name, value in row if _is_set(value)} for row in rows]


def names(record: Record, field: str) -> list[str]:
    return record[field].split(",") if field in record else []


def number(record: Record, field: str) -> int | None:
    """A field's leading number: 5 of 5(2), which is a limit and its use."""
    match = re.match(r"\d+", record.get(field, ""))
    return int(match[0]) if match else None


def least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _is_set(value: str) -> bool:
    return bool(value) and value not in _UNSET
