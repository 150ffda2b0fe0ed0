"""Whether a node's features meet a --constraint expression."""

import re
from collections.abc import Collection, Iterator


def satisfies(features: Collection[str], constraint: str) -> bool:
    """For a job of one node, where counts mean nothing and brackets are parentheses."""
    tokens = re.findall(r"[][()&|,]|[^][()&|,]+", re.sub(r"\*\d+", "", constraint))
    return _evaluate(iter(tokens), features, depth=0)


def _evaluate(tokens: Iterator[str], features: Collection[str], depth: int) -> bool:
    # Slurm reads the operators from left to right; neither binds tighter.
    result, either = True, False
    for token in tokens:
        if token in (")", "]"):
            break
        if token in ("&", ",", "|"):
            either = token == "|"
            continue
        nested = token in ("(", "[") and depth < 10
        term = _evaluate(tokens, features, depth + 1) if nested else token in features
        result = (result or term) if either else (result and term)
    return result
