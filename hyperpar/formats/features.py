"""The features that a checkpoint may need of its reader. An older release takes what it does not know for damage."""

import re
from collections.abc import Iterable

from hyperpar import dtypes
from hyperpar.platform import codec

TYPED_VALUES = "typed_values"
PACKED_RECORDS = "packed_records"

_FEATURES_BY_DTYPE = {name: dtype.feature for name, dtype in dtypes.DTYPES.items() if dtype.feature}

KNOWN_FEATURES = frozenset({TYPED_VALUES, PACKED_RECORDS, *_FEATURES_BY_DTYPE.values()})
"""What a manifest's `requires` may list. A release that stores something new adds a name here."""

# An optimizer's record is JSON within a JSON string, where each quote has a backslash before it.
_TYPED_VALUE = re.compile(rb'\{\\*"%b\\*":\[' % codec.TYPED_TAG.encode())
_NUMPY_VALUE = re.compile(rb'\{\\*"(?:scalar|array)\\*":\[\\*"(\w+)')


def features_of_dtypes(names: Iterable[str]) -> set[str]:
    return {_FEATURES_BY_DTYPE[name] for name in _FEATURES_BY_DTYPE.keys() & names}


def features_of_json(text: bytes) -> set[str]:
    """The features of the encoded values in some compact JSON. Searching it is far quicker than walking them."""
    features = features_of_dtypes(name.decode() for name in _NUMPY_VALUE.findall(text))
    if _TYPED_VALUE.search(text):
        features.add(TYPED_VALUES)
    return features
