"""The site commands: init, check, show and cron."""

from pathlib import Path
from typing import Annotated

import typer

from hpcwdl.cli import options
from hpcwdl.cli.terminal import say, show
from hpcwdl.errors import BadInput

app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Write, check and show the settings for your cluster."
)


@app.command()
def init() -> None:
    """Print a commented site file for this cluster.

    \b
    Example:
      hpcwdl site init > site.toml
    """
    from hpcwdl.site_commands.init import draft_site_file

    show(draft_site_file().rstrip("\n"))


@app.command()
def cron() -> None:
    """Print a crontab line that keeps your runs going.

    Most people do not need it. It is for clusters whose compute nodes may not call sbatch.

    \b
    Example:
      hpcwdl site cron
    """
    from hpcwdl.site_commands.cron import cron_line

    show(cron_line())


@app.command(cls=options.Subcommand)
def check(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="A site file, read over the others as --site is.")
    ] = None,
    site: options.SiteFile = None,
    probe: Annotated[bool, typer.Option("--probe", help="Also run a test job on each partition.")] = False,
    folder: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="The folder that the test jobs try to write in.")
    ] = Path(),
    image: Annotated[
        str | None, typer.Option(metavar="NAME", help="The image that they try to start.")
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="SPAN", help="How long to wait for them.")] = "5m",
) -> None:
    """Check the settings against the cluster. Exits with 2 on a fault.

    \b
    Examples:
      hpcwdl site check site.toml
      hpcwdl site check --probe --dir /scratch/me --image ubuntu:24.04
    """
    from hpcwdl.site.value_readers import read_time
    from hpcwdl.site_commands.check import check_site

    if file and site:
        raise BadInput("give the site file once, as FILE or with --site")
    try:
        seconds = read_time(timeout)
    except ValueError as error:
        raise BadInput(f"--timeout: {error}") from None
    show(check_site(file or site, say))
    if probe:
        from hpcwdl.site_commands.probe import probe_site

        probe_site(file or site, folder, image, seconds, say, show)


@app.command("show", cls=options.Subcommand)
def show_site(
    site: options.SiteFile = None,
    cpu: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The CPUs that a task asks for.")
    ] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Its memory, like 8G.")] = None,
    time: Annotated[str | None, typer.Option(metavar="SPAN", help="Its time, like 2h.")] = None,
    gpus: Annotated[int | None, typer.Option(metavar="N", min=0, help="Its GPUs.")] = None,
    gpu_type: Annotated[str | None, typer.Option(metavar="NAME", help="Their type.")] = None,
    constraint: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The node features it needs.")
    ] = None,
    preemptible: Annotated[bool, typer.Option("--preemptible", help="It may be preempted.")] = False,
    partition: options.Partition = None,
    account: options.Account = None,
    qos: options.Qos = None,
    reservation: options.Reservation = None,
    clusters: options.Clusters = None,
) -> None:
    """Show the settings in force, or which partition a task would go to and why.

    \b
    Examples:
      hpcwdl site show
      hpcwdl site show --cpu 8 --memory 100G --time 12h
    """
    from hpcwdl.api.options import read_memory, read_time
    from hpcwdl.model import Request
    from hpcwdl.site.settings import Overrides
    from hpcwdl.site_commands.show import explain_request, show_settings

    overrides = Overrides(
        partition=partition, account=account, qos=qos, reservation=reservation, clusters=clusters
    )
    request = Request(
        cpu=cpu,
        memory=read_memory(memory),
        time=read_time(time),
        gpus=int(bool(gpu_type)) if gpus is None else gpus,
        gpu_type=gpu_type,
        constraint=constraint,
        preemptible=int(preemptible),
    )
    asked = request != Request() or gpus is not None
    show("\n".join(explain_request(request, site, overrides) if asked else show_settings(site, overrides)))
