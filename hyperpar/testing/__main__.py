"""`python -m hyperpar.testing NAME` runs the conformance suite as a job on this machine."""

import sys
import tempfile

import click

from hyperpar.dtypes import DTYPES
from hyperpar.errors import HyperparError
from hyperpar.platform import get_platform, init
from hyperpar.testing import check_platform, run_ranks

_COMMAND = ("-m", "hyperpar.testing")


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
    try:
        get_platform(name)
    except HyperparError as error:
        raise click.UsageError(str(error)) from None
    try:
        if directory is not None:
            _check_as_rank(name, directory, timeout)
            return
        with tempfile.TemporaryDirectory() as shared:
            command = [sys.executable, *_COMMAND, "--directory", shared, "--timeout", str(timeout), "--", name]
            click.echo(run_ranks(command, world_size or 1, timeout=timeout)[0], nl=False)
    except HyperparError as error:
        raise click.ClickException(str(error)) from None


def _check_as_rank(name: str, directory: str, timeout: float) -> None:
    platform = init(name, timeout=timeout)
    supported = check_platform(platform, directory)
    if platform.get_rank() == 0:
        click.echo(f"platform {name!r} conforms with a world size of {platform.get_world_size()}")
        if refused := [dtype for dtype in DTYPES if dtype not in supported]:
            click.echo(f"dtypes it refuses: {', '.join(refused)}")
    platform.stop()


if __name__ == "__main__":
    main(prog_name=" ".join(("python", *_COMMAND)))
