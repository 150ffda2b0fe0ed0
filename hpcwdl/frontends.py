"""The kinds of document that hpcwdl runs."""

from hpcwdl.frontend import FrontEnd


def front_end(kind: str) -> FrontEnd:
    """The front end for a kind of document. Each is imported only when it is needed."""
    if kind == "wdl":
        from hpcwdl.wdl import frontend as wdl

        return wdl
    if kind == "tes":
        from hpcwdl.tes import frontend as tes

        return tes
    from hpcwdl.tibanna import frontend as tibanna

    return tibanna
