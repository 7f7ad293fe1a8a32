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
DTYPES = {f"torch.{name}": name for name in dtypes.DTYPES}

DCP_METADATA_FILE = ".metadata"
DCP_MODULE = "torch.distributed.checkpoint.metadata"
DCP_STORAGE_INFO = "torch.distributed.checkpoint.filesystem._StorageInfo"
