"""The formats that come with hyperpar, in the order in which they are tried."""

from hyperpar.checkpoint.foreign import Format
from hyperpar.formats import huggingface, mindspore_ckpt, per_rank
from hyperpar.formats.cosmos.files import open_cosmos
from hyperpar.formats.cosmos.run import CosmosSteps
from hyperpar.formats.orbax import reading as orbax_reading
from hyperpar.formats.orbax import writing as orbax_writing
from hyperpar.formats.pytorch import dcp
from hyperpar.formats.pytorch.saved import open_torch_file

FORMATS = [
    Format("cosmos", open_cosmos, _keep_run=CosmosSteps),
    Format("dcp", dcp.open_dcp, dcp.write, dcp.cannot_store),
    Format("orbax", orbax_reading.open_orbax, orbax_writing.write, orbax_writing.cannot_store),
    Format("per-rank", per_rank.open_per_rank),
    Format("hf", huggingface.open_weights, huggingface.write, lambda source: list(source.values)),
    Format("torch", open_torch_file),
    Format("mindspore", mindspore_ckpt.open_ckpt, mindspore_ckpt.write, mindspore_ckpt.cannot_store, is_one_file=True),
]
