"""The groups of WDL versions that are treated differently."""

LENIENT = ("draft-2", "1.0")  # written for Cromwell, which lets much pass that later versions forbid
BEFORE_1_2 = (*LENIENT, "1.1")
