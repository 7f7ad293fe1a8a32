"""What checkpoints are called: hyperpar's step directories, and the files of the Cosmos scheme."""

from hyperpar.formats.cosmos.naming import TRAINER_KEY as TRAINER_KEY
from hyperpar.formats.cosmos.naming import CosmosFile, CosmosNaming
from hyperpar.formats.step_names import LATEST_POINTER, parse_step_name, step_name

__all__ = ["LATEST_POINTER", "CosmosFile", "CosmosNaming", "parse_step_name", "step_name"]
