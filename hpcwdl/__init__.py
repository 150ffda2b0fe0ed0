"""Run WDL, TES batches and Tibanna jobs on Slurm as job arrays. See docs/python.md."""

__version__ = "0.2.0"

# Every element imports this package, so its names are imported only when they are used.
_HOMES = {
    "BadInput": "errors",
    "HpcwdlError": "errors",
    "Run": "api.run",
    "Status": "report.status",
    "check": "api.documents",
    "dry_run": "api.submit",
    "list_runs": "api.run",
    "open_run": "api.run",
    "pull": "api.documents",
    "resubmit_all": "api.cron",
    "submit": "api.submit",
    "template": "api.documents",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hpcwdl.api.cron import resubmit_all as resubmit_all
    from hpcwdl.api.documents import check as check
    from hpcwdl.api.documents import pull as pull
    from hpcwdl.api.documents import template as template
    from hpcwdl.api.run import Run as Run
    from hpcwdl.api.run import list_runs as list_runs
    from hpcwdl.api.run import open_run as open_run
    from hpcwdl.api.submit import dry_run as dry_run
    from hpcwdl.api.submit import submit as submit
    from hpcwdl.errors import BadInput as BadInput
    from hpcwdl.errors import HpcwdlError as HpcwdlError
    from hpcwdl.report.status import Status as Status
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'hpcwdl' has no attribute {name!r}")
        return getattr(__import__(f"hpcwdl.{_HOMES[name]}", fromlist=[name]), name)
