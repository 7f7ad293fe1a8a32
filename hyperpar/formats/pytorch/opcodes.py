"""Goes through a pickle's instructions before it is unpickled, to find where it ends and to refuse what is too much.

Python's quick unpickler cannot be stopped part-way, and allocates whatever size of memo a file asks for. `pickletools`
takes a microsecond for each instruction, so runs of the common ones are passed over with a regular expression.
"""

import pickle
import pickletools
import re
from functools import cache
from typing import IO

from hyperpar.formats.files import MAX_METADATA_BYTES

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_EXTENSIONS = ("EXT1", "EXT2", "EXT4")  # they name a class through a registry of this process
_LOOKED_AT_SINGLY = ("STOP", "PUT", "LONG_BINPUT", "BINPERSID", *_EXTENSIONS)
_RUN_LENGTH = 256
_INSTRUCTIONS_PER_ITEM = 5  # a number takes one, a text two, and an empty OrderedDict four
_INSTRUCTIONS_PER_TENSOR = 64  # a Parameter with four dims takes about fifty
_SHORT_TEXT_BYTES = 128
_FIRST_READ_BYTES = 4096
_MIN_MEMO_BITS = 16


class TooLongError(Exception):
    """The pickle has more instructions, or more bytes, than the limit."""


def read_pickle(file: IO[bytes], max_items: int) -> bytes:
    """Reads one pickle, and leaves the file at its end.

    Raises:
        TooLongError: It has more instructions than so many items could take. A tensor is one item.
        pickle.UnpicklingError: It is not whole.
    """
    start = file.tell()
    data = bytearray()
    position = 0
    instructions_left = max_items * _INSTRUCTIONS_PER_ITEM
    tensor_count = 0
    common, common_run = _common_patterns(_MIN_MEMO_BITS)
    while instructions_left >= 0 and tensor_count <= max_items:
        run = common_run.match(data, position)
        if run is not None:
            is_full = common.match(data, run.end()) is not None
            instructions_left -= _RUN_LENGTH if is_full else len(common.findall(data, position, run.end()))
            position = run.end()
            continue
        end = _end_of_instruction(data, position)
        if end is None:
            _read_more(file, data)
            common, common_run = _common_patterns(max(_MIN_MEMO_BITS, len(data).bit_length()))
        elif data[position] == pickle.STOP[0]:
            file.seek(start + end)
            return bytes(memoryview(data)[:end])
        elif data[position] == pickle.BINPERSID[0]:  # each tensor refers to its storage so
            tensor_count += 1
            instructions_left += _INSTRUCTIONS_PER_TENSOR
            position = end
        else:
            instructions_left -= 1
            position = end
    raise TooLongError


def _read_more(file: IO[bytes], data: bytearray) -> None:
    if len(data) >= MAX_METADATA_BYTES:
        raise TooLongError
    more = file.read(max(_FIRST_READ_BYTES, len(data) // 4))
    if not more:
        raise pickle.UnpicklingError("it ends too soon")
    data += more


def _end_of_instruction(data: bytearray, position: int) -> int | None:
    """None if the data ends before the instruction does."""
    if position == len(data):
        return None
    opcode = _OPCODES.get(data[position])
    if opcode is None or opcode.name in _EXTENSIONS:
        raise pickle.UnpicklingError(f"byte {position} is no instruction that can be followed")
    start = position + 1
    size = 0 if opcode.arg is None else opcode.arg.n
    if size == pickletools.UP_TO_NEWLINE:
        end = data.find(b"\n", start) + 1
        if end and opcode.name in ("GLOBAL", "INST"):  # a module, and then a name
            end = data.find(b"\n", end) + 1
    elif size in _LENGTH_BYTES:
        end = start + _LENGTH_BYTES[size]
        end += int.from_bytes(data[start:end], "little")
    else:
        end = start + size
    if not 0 < end <= len(data):
        return None

    if opcode.name in ("PUT", "LONG_BINPUT"):
        index = int(data[start:end]) if opcode.name == "PUT" else int.from_bytes(data[start:end], "little")
        if index > len(data):
            raise pickle.UnpicklingError("it numbers more objects than it has")
    return end


@cache
def _common_patterns(memo_bits: int) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Patterns for one common instruction, and for a run of them.

    Those are the instructions of a fixed size, short texts, and entries of the memo that are numbered below a limit.
    """
    codes_by_size: dict[int, bytes] = {}
    for code, opcode in _OPCODES.items():
        if opcode.name not in _LOOKED_AT_SINGLY:
            size = 0 if opcode.arg is None else opcode.arg.n
            codes_by_size[size] = codes_by_size.get(size, b"") + _escaped(code)
    choices = [b"[%s]%s" % (codes, b"." * size) for size, codes in sorted(codes_by_size.items()) if size >= 0]

    highest_index = ((1 << memo_bits) - 1).to_bytes(4, "little")
    choices.append(pickle.LONG_BINPUT + b"".join(b"[\\x00-%s]" % _escaped(byte) for byte in highest_index))
    choices.append(pickle.GLOBAL + b"[^\n]{0,200}\n[^\n]{0,200}\n")
    for size, padding in ((pickletools.TAKEN_FROM_ARGUMENT1, b""), (pickletools.TAKEN_FROM_ARGUMENT4U, b"\\x00" * 3)):
        texts = [b"%s%s.{%d}" % (_escaped(length), padding, length) for length in range(_SHORT_TEXT_BYTES)]
        choices.append(b"[%s](?:%s)" % (codes_by_size[size], b"|".join(texts)))
    one = b"(?:%s)" % b"|".join(choices)
    return re.compile(one, re.DOTALL), re.compile(b"%s{1,%d}" % (one, _RUN_LENGTH), re.DOTALL)


def _escaped(byte: int) -> bytes:
    return b"\\x%02x" % byte
