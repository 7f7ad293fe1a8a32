"""`hyperpar run`."""

import glob
import os
import re
import shutil
from pathlib import Path
from typing import Any

import click

from hyperpar.restart import RetryController
from hyperpar.restart.supervisor.detection import framework_of
from hyperpar.restart.supervisor.options import Options
from hyperpar.restart.supervisor.supervisor import Supervisor

_SECONDS = click.FloatRange(0, 1e9, min_open=True)
_MAX_WORKERS = 4096
# torchrun's flags that have no effect here.
_IGNORED = (
    "--monitor-interval",
    "--start-method",
    "--rdzv-backend",
    "--rdzv-conf",
    "--node-rank",
    "--tee -t",
    "--redirects -r",
    "--local-ranks-filter",
    "--logs-specs",
    "--event-log-handler",
    "--numa-binding",
)


def _span(context: click.Context, option: click.Parameter, text: str) -> tuple[int, int]:
    if option.name == "workers" and text in ("auto", "cpu", "gpu"):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = len(glob.glob("/dev/nvidia[0-9]*") if visible is None else list(filter(None, visible.split(","))))
        text = str(gpus if text == "gpu" or (text == "auto" and gpus) else len(os.sched_getaffinity(0)))
    match = re.fullmatch(r"(\d{1,6})(?::(\d{1,6}))?", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= _MAX_WORKERS:
        raise click.BadParameter(f"expected N or MIN:MAX, from 1 to {_MAX_WORKERS}; found {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _accepting_ignored(command: Any) -> Any:
    for flag in _IGNORED:
        command = click.option(*flag.split(), hidden=True, expose_value=False)(command)
    return click.option("--standalone", "--run-path", is_flag=True, hidden=True, expose_value=False)(command)


@click.command(
    context_settings={"allow_interspersed_args": False, "token_normalize_func": lambda word: word.replace("_", "-")}
)
@click.option("--platform", help="torch, jax or mindspore; by default, the one that SCRIPT imports.")
@click.option(
    "--nproc-per-node", "--nproc", "workers", default="1", callback=_span, help="N, MIN:MAX, auto, cpu or gpu."
)
@click.option("--nnodes", "nodes", default="1", callback=_span, help="N or MIN:MAX.")
@click.option("--max-restarts", type=click.IntRange(0), default=3, show_default=True, help="After failures.")
@click.option("--max-preemptions", type=click.IntRange(0), default=100, show_default=True)
@click.option("--restart-window", type=_SECONDS, help="Count restarts over only this many seconds.")
@click.option(
    "--backoff", type=click.FloatRange(0), default=0.5, show_default=True, help="After a second quick failure."
)
@click.option("--hang-timeout", type=_SECONDS, help="Seconds between pings; 600 by default, once a rank has pinged.")
@click.option("--grace", type=_SECONDS, default=30, show_default=True, help="Seconds for saving after SIGTERM.")
@click.option("--preload", metavar="MODULE", multiple=True, help="Import this too before forking.")
@click.option("--fork/--no-fork", default=True, help="Fork the workers from a parent that has done the imports.")
@click.option("--log-dir", metavar="DIR", help="By default, a new temporary directory.")
@click.option(
    "--rendezvous", metavar="URL", envvar="HYPERPAR_RENDEZVOUS", help="redis:// or rediss://, for several nodes."
)
@click.option("--rdzv-id", "job_id", help="The job's name on that server; by default, SCRIPT's.")
@click.option("--rdzv-endpoint", hidden=True, expose_value=False)
@click.option(
    "--rdzv-timeout",
    "rendezvous_timeout",
    type=_SECONDS,
    default=600,
    show_default=True,
    help="Seconds to wait for nodes, or for Redis.",
)
@click.option(
    "--node-timeout", type=_SECONDS, default=10, show_default=True, help="Seconds of silence that lose a node."
)
@click.option("--world-divisible-by", "divisor", type=click.IntRange(1), default=1, help="Other ranks are spares.")
@click.option("--local-addr", "address", help="This node's address, as the others reach it.")
@click.option("--master-addr", hidden=True, expose_value=False)
@click.option("--master-port", "port", type=click.IntRange(1, 65535), help="For the first attempt.")
@click.option("--role", default="default", hidden=True)
@click.option("-m", "--module", "kind", flag_value="module", help="SCRIPT is a module, as for python -m.")
@click.option("--no-python", "kind", flag_value="program", help="SCRIPT is a program.")
@_accepting_ignored
@click.argument("command", metavar="SCRIPT [ARGUMENTS]...", nargs=-1, required=True, type=click.UNPROCESSED)
def run(max_restarts: int, max_preemptions: int, restart_window: float | None, backoff: float, **options: Any) -> None:
    """Launch a training script, and restart it after crashes, hangs and lost nodes."""
    target, kind = options["command"][0], options.pop("kind") or "script"
    if (kind == "script" and not os.path.isfile(target)) or (kind == "program" and not shutil.which(target)):
        raise click.UsageError(f"there is no {kind} at {target}")
    if options["nodes"][1] > 1 and not options["rendezvous"]:
        raise click.UsageError("several nodes meet through Redis or Valkey; pass --rendezvous redis://HOST:PORT")
    if options["divisor"] > options["workers"][1] * options["nodes"][1]:
        raise click.UsageError("--world-divisible-by is larger than --nproc-per-node x --nnodes")
    options["platform"] = options["platform"] or (None if kind == "program" else framework_of(kind, target))
    options["job_id"] = options["job_id"] or f"{Path(target).name}{os.environ.get('SLURM_JOB_ID', '')}"
    options["preload"] = tuple(name for names in options["preload"] for name in names.split(","))
    controller = RetryController(
        max_failures=max_restarts,
        max_preemptions=max_preemptions,
        window_seconds=restart_window,
        backoff_seconds=backoff,
    )
    raise SystemExit(Supervisor(Options(kind=kind, controller=controller, **options)).run())
