"""`hyperpar rollback`."""

import click

from hyperpar.cli.output import counted, json_option, print_json, print_line
from hyperpar.errors import InvalidValueError
from hyperpar.formats.native.directory import is_committed
from hyperpar.runs.catalog import Catalog, Health
from hyperpar.runs.non_finite import way_back
from hyperpar.runs.rollback import find_step, roll_back_to
from hyperpar.runs.run import open_run_as_found
from hyperpar.storage import open_storage


@click.command()
@click.argument("path", metavar="RUN")
@click.argument("step", type=click.IntRange(min=0))
@json_option
def rollback(path: str, step: int, as_json: bool) -> None:
    """Make STEP a run's latest step. The later ones are set aside, where they still load; nothing is deleted.

    A job that is saving into the run fails at its next save. When it is started again, it resumes from STEP.
    """
    storage = open_storage(path)
    if is_committed(storage):
        raise InvalidValueError(f"{storage.location} is one checkpoint; give the directory of the run that holds it")
    run = open_run_as_found(storage)
    found = find_step(run, step)
    run.open(found).check_files()
    set_aside = roll_back_to(run, found, is_command=True).set_aside

    if as_json:
        moved = [{"step": other, "path": new_path} for other, new_path in set_aside]
        print_json({"path": run.path(found), "step": step, "set_aside": moved})
    else:
        print_line(f"{storage.location}: the latest step is now {step}; {counted(len(set_aside), 'step')} set aside")
        for _, new_path in set_aside:
            print_line(f"  - {new_path}")

    catalog = Catalog(run.own)
    if run.is_own(found) and catalog.info(step).health is Health.NON_FINITE:
        catalog.list_steps()
        print_line(f"Step {step} is NOT FINITE. {way_back(run, catalog, step)}", err=True)
