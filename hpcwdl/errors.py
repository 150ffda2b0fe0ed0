"""Errors that reach users as a message, never as a traceback."""

from collections.abc import Sequence
from enum import Enum

_KEYS_NAMED = 5
PROBLEMS_SHOWN = 200


class ErrorType(str, Enum):
    """The error JSON's built-in values of `errorType`."""

    COMMAND_FAILED = "CommandFailed"
    OUT_OF_MEMORY = "OutOfMemory"
    TIMEOUT = "Timeout"
    PREEMPTED = "Preempted"
    NODE_FAILURE = "NodeFailure"
    CANCELLED = "Cancelled"
    LOST = "Lost"
    INPUT = "InputError"
    OUTPUT = "OutputError"
    CONTAINER = "ContainerError"
    SUBMIT = "SubmitError"
    EVALUATION = "EvaluationError"


class HpcwdlError(Exception):
    """Something went wrong that the message explains in full."""


class BadInput(HpcwdlError):
    """A wrong document, input or setting. Nothing was submitted."""


class ShardError(HpcwdlError):
    """One shard cannot succeed. The message is its `reason`."""

    def __init__(self, error_type: ErrorType, reason: str) -> None:
        super().__init__(reason)
        self.error_type = error_type


class Problems:
    """Collects faults in the input, so that one message names them all."""

    def __init__(self) -> None:
        self.shown: list[str] = []
        self.count = 0

    def add(self, problem: str) -> None:
        self.count += 1
        if self.count <= PROBLEMS_SHOWN:
            self.shown.append(problem)

    def raise_any(self) -> None:
        if self.count:
            hidden = self.count - len(self.shown)
            raise BadInput("\n".join(self.shown + [f"and {hidden:,} more"] * bool(hidden)))


def install_advice(extra: str) -> str:
    """How to add an optional part of hpcwdl, as the manual does."""
    return f"run `scripts/install '.[{extra}]'` in hpcwdl's clone"


def did_you_mean(word: str, known: Sequence[str]) -> str:
    """A suffix for a message that suggests the nearest known word, or nothing."""
    from difflib import get_close_matches

    near = get_close_matches(word, known, n=1)
    return f"; did you mean {near[0]!r}?" if near else ""


def refuse_shards(reasons: dict[str, str]) -> None:
    """If there are any reasons, raise BadInput with a line for each. They are given by shard's key."""
    problems, keys_of = Problems(), dict[str, list[str]]()
    for key, reason in reasons.items():
        keys_of.setdefault(reason, []).append(key)
    for reason, keys in keys_of.items():
        more = f" and {len(keys) - _KEYS_NAMED} more" if len(keys) > _KEYS_NAMED else ""
        problems.add(f"{', '.join(keys[:_KEYS_NAMED])}{more}: {reason}")
    problems.raise_any()
