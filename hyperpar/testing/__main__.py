"""`python -m hyperpar.testing NAME` runs the conformance suite as a job on this machine."""

import sys
import tempfile

import click

from hyperpar.dtypes import DTYPES
from hyperpar.errors import HyperparError
from hyperpar.platform import get_platform, init
from hyperpar.testing.processes import run_ranks
from hyperpar.testing.suite import check_platform

_MODULE = "hyperpar.testing"


@click.command()
@click.argument("name")
@click.option("--world-size", type=click.IntRange(min=1), help="Start this many processes.  [default: 1]")
@click.option("--timeout", type=click.FloatRange(min=1), default=300, show_default=True, help="Seconds to allow them.")
@click.option(
    "--directory",
    type=click.Path(file_okay=False),
    help="Start no processes: act as one rank of a launcher's job, in this empty folder that all ranks share.",
)
def main(name: str, world_size: int | None, timeout: float, directory: str | None) -> None:
    """Checks that the platform NAME does what hyperpar relies on."""
    if directory is not None and world_size is not None:
        raise click.UsageError("with --directory the launcher sets the world size; leave out --world-size")
    # A platform that cannot be loaded is bad usage, with status 2. One that fails a check gives status 1.
    try:
        get_platform(name)
    except HyperparError as error:
        raise click.UsageError(str(error)) from None
    try:
        if directory is None:
            _check_in_new_job(name, world_size or 1, timeout)
        else:
            _check_as_rank(name, directory, timeout)
    except HyperparError as error:
        raise click.ClickException(str(error)) from None


def _check_in_new_job(name: str, world_size: int, timeout: float) -> None:
    """Starts this command again for each rank, and shows what rank 0 says."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", _MODULE, "--directory", directory, "--timeout", str(timeout), "--", name]
        outputs = run_ranks(command, world_size, timeout=timeout)
    click.echo(outputs[0], nl=False)


def _check_as_rank(name: str, directory: str, timeout: float) -> None:
    platform = init(name, timeout=timeout)
    supported = check_platform(platform, directory)
    if platform.get_rank() == 0:
        click.echo(f"platform {name!r} conforms with a world size of {platform.get_world_size()}")
        refused = [dtype for dtype in DTYPES if dtype not in supported]
        if refused:
            click.echo(f"dtypes it refuses: {', '.join(refused)}")
    platform.stop()


if __name__ == "__main__":
    main(prog_name=f"python -m {_MODULE}")
