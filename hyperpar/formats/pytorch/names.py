"""The names that PyTorch's pickles give to types."""

from hyperpar import dtypes

STORAGE_DTYPES = {
    "torch.FloatStorage": "float32",
    "torch.DoubleStorage": "float64",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
    "torch.ComplexFloatStorage": "complex64",
    "torch.ComplexDoubleStorage": "complex128",
}
UNTYPED_STORAGE = "torch.storage.UntypedStorage"
# PyTorch has the names of the narrow integers, but can do nothing with such a tensor, nor save it.
_LACKING = {
    "int2",
    "uint2",
    "int4",
    "uint4",
    "qint4x2",
    "float4_e2m1fn",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
}
DTYPES = {f"torch.{name}": name for name in dtypes.DTYPES if name not in _LACKING}

DCP_ALIASES_KEY = "hyperpar_aliases"
DCP_METADATA_FILE = ".metadata"
DCP_MODULE = "torch.distributed.checkpoint.metadata"
DCP_STORAGE_INFO = "torch.distributed.checkpoint.filesystem._StorageInfo"
