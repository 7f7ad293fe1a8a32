"""Small runs, and ways to look at them that work on any storage."""

import json

from click.testing import CliRunner

import hyperpar as hp
from hyperpar.cli import main
from hyperpar.formats.native.directory import is_committed
from hyperpar.formats.step_names import parse_step_name
from hyperpar.storage import open_storage
from tests.support.puppets import Puppet, state_of


def train(run, steps, **options):
    """Has another job resume the run, and save these steps. The stamp of each is its number."""
    with Puppet(run, **options) as job:
        job.do("resume")
        for step in steps:
            job.do("save", step, step)


def blank():
    return state_of(-1, -1)


def steps_in(run):
    storage = open_storage(run)
    names = [name for name in storage.names() if parse_step_name(name) is not None]
    return [parse_step_name(name) for name in names if is_committed(storage.child(name))]


def command(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def inspected(run):
    result = command("inspect", run, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def set_aside_stamps(run):
    return [hp.read(found["path"])["stamp"] for found in inspected(run)["set_aside"]]
