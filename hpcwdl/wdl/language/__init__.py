"""The WDL language: from a document's text to a checked program, and from its expressions to values."""

import sys

# Checking, storing and evaluating recurse a few times for each level that a document may nest.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 10_000))
