"""The header of a safetensors file. It is written here because the library wants every tensor in memory at once."""

import msgspec

LENGTH_BYTES = 8
_DATA_ALIGNMENT = 64


def encode_header(entries: dict[str, object]) -> bytes:
    text = msgspec.json.encode(entries)
    text += b" " * (-(LENGTH_BYTES + len(text)) % _DATA_ALIGNMENT)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
