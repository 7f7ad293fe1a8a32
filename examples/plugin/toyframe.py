"""A toy framework: tensors that wrap NumPy arrays, and processes that talk through files in a shared folder."""

import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(eq=False)
class Tensor:
    data: Any


@dataclass
class Model:
    weights: dict[str, Tensor]


@dataclass
class Runtime:
    folder: Path
    rank: int
    size: int
    timeout: float
    rounds: Counter[tuple[int, ...]] = field(default_factory=Counter)

    def all_gather(self, data: bytes, ranks: tuple[int, ...]) -> list[bytes]:
        self.rounds[ranks] += 1
        files = {rank: self.folder / f"{'_'.join(map(str, ranks))}-{self.rounds[ranks]}-{rank}" for rank in ranks}
        draft = files[self.rank].with_suffix(".draft")
        draft.write_bytes(data)
        draft.rename(files[self.rank])
        deadline = time.monotonic() + self.timeout
        while late := [rank for rank, file in files.items() if not file.exists()]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"ranks {late} did not arrive")
            time.sleep(0.001)
        return [file.read_bytes() for file in files.values()]
