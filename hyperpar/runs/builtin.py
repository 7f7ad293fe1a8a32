"""The run directories that come with hyperpar."""

from hyperpar.checkpoint.step_store import RunDirectory
from hyperpar.runs.cosmos_store import open_cosmos_store
from hyperpar.runs.native_store import open_native_store
from hyperpar.runs.other_tools import open_other_tools_store

RUN_DIRECTORIES = [
    RunDirectory("cosmos", open_cosmos_store),
    RunDirectory("hyperpar", open_native_store),
    RunDirectory("other tools", open_other_tools_store),
]
