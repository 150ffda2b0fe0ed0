from support.reruns import runs  # noqa: F401
