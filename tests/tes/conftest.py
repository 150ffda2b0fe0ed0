from support.batches import each_lab, lab  # noqa: F401
