"""Values from YAML's parse events.

PyYAML's own loaders type scalars by their looks, hold a node graph many times the file's size, and set no
limit on depth or aliases.
"""

from collections.abc import Iterator

import yaml

from hpcwdl.errors import BadInput
from hpcwdl.model import Json
from hpcwdl.readers.cells import Cell
from hpcwdl.readers.depth import MAX_DEPTH, too_deep
from hpcwdl.readers.pasted import paste_advice
from hpcwdl.units import MIB, show_size

MAX_YAML_BYTES = 128 * MIB  # of the text, and of what its aliases add
_VALUE_BYTES = 16  # what a value counts for besides its text
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_STANDARD_TAG = "tag:yaml.org,2002:"


def build_value(text: str, source: object) -> Json:
    if len(text) > MAX_YAML_BYTES:
        raise BadInput(
            f"{source}: is larger than the limit of {show_size(MAX_YAML_BYTES)} for YAML; use JSON"
        )
    events = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    try:
        return _Builder(events, source).only_document()
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")[: error.problem_mark.line + 1] if error.problem_mark else []
        # A key without its space runs on, so the fault shows a line later.
        advice = _advice(lines[-1:]) or paste_advice("\n".join(reversed(lines[-2:])))
        raise _fault(source, error.problem_mark, f"is not valid YAML: {error.problem}{advice}") from error
    except yaml.YAMLError as error:
        raise BadInput(f"{source}: is not valid YAML: {' '.join(str(error).split())}") from error


class _Builder:
    """Builds one document's value from its parse events, within the limits on depth and aliases."""

    def __init__(self, events: Iterator[Json], source: object) -> None:
        self.events = events
        self.source = source
        self.anchors: dict[str, tuple[Json, int]] = {}  # each with its size
        self.keys: dict[str, str] = {}  # one copy of each, however many rows have it
        self.size = 0
        self.repeated = 0

    def only_document(self) -> Json:
        document = None
        for event in self.events:
            if isinstance(event, yaml.NodeEvent) and (value := self.value(event, 0)) is not None:
                if document is not None:
                    raise _fault(
                        self.source, event.start_mark, "a second document starts; keep one in a file"
                    )
                document = value
        return document

    def value(self, event: Json, depth: int) -> Json:
        if isinstance(event, yaml.AliasEvent):
            return self.alias(event)
        if event.tag and event.tag != "!" and not event.tag.startswith(_STANDARD_TAG):
            raise _fault(self.source, event.start_mark, f"unknown tag {event.tag}; put the text in quotes")
        start = self.size
        self.size += _VALUE_BYTES
        if isinstance(event, yaml.ScalarEvent):
            self.size += len(event.value)
            value = _scalar(event)
        elif depth >= MAX_DEPTH:
            raise too_deep(self.source)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, depth + 1) for item in self.children()]
        else:
            value = self.mapping(depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = value, self.size - start
        return value

    def children(self) -> Iterator[Json]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def mapping(self, depth: int) -> dict[str, Json]:
        merged: dict[str, Json] = {}
        own: dict[str, Json] = {}
        for event in self.children():
            key = self.value(event, depth)
            value = self.value(next(self.events), depth)
            if key == "<<" and isinstance(key, Cell):
                for base in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise _fault(self.source, event.start_mark, "<< merges only mappings")
                    merged.update(base)
            elif isinstance(key, str) or isinstance(event, yaml.ScalarEvent):
                name = str(event.value if key is None else key)
                own[self.keys.setdefault(name, name)] = value
            else:
                raise _fault(
                    self.source, event.start_mark, "a key must be text; put text with { or [ in quotes"
                )
        return merged | own if merged else own

    def alias(self, event: Json) -> Json:
        if event.anchor not in self.anchors:
            problem = f"*{event.anchor} names no finished anchor; put text that starts with * in quotes"
            raise _fault(self.source, event.start_mark, problem)
        value, size = self.anchors[event.anchor]
        self.size += size
        self.repeated += size
        if self.repeated > MAX_YAML_BYTES:
            problem = f"aliases repeat more than the limit of {show_size(MAX_YAML_BYTES)}"
            raise _fault(self.source, event.start_mark, problem)
        return value


def _scalar(event: Json) -> Json:
    if event.tag in ("!", f"{_STANDARD_TAG}str") or (event.style and not event.tag):
        return event.value
    return None if event.value in _NULLS else Cell(event.value)


def _advice(lines: list[str]) -> str:
    if any("{%" in line for line in lines):
        return "; put text that has {% ... %} in quotes"
    return (
        "; indent with spaces, not tabs" if any(line.lstrip(" ").startswith("\t") for line in lines) else ""
    )


def _fault(source: object, mark: Json, problem: str) -> BadInput:
    place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
    return BadInput(f"{source}{place}: {problem}")
