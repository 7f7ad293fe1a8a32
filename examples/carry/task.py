"""What the three programs share: the model's size, Adam's settings and the data. The task is to sort digits."""

import numpy as np

VOCABULARY, LENGTH = 10, 12
WIDTH, HEADS, LAYERS = 32, 4, 2
HEAD_WIDTH = WIDTH // HEADS
LEARNING_RATE, BETA1, BETA2, EPSILON = 1e-3, 0.9, 0.95, 1e-8
NORM_EPSILON = 1e-5
EXAMPLES, BATCH_SIZE = 4096, 64


class Batches:
    """Reads the examples in a new order every epoch. Its state is the position."""

    def __init__(self) -> None:
        self.digits = np.random.default_rng(0).integers(VOCABULARY, size=(EXAMPLES, LENGTH), dtype=np.int32)
        self.position = 0

    def __next__(self) -> tuple[np.ndarray, np.ndarray]:
        epoch, start = divmod(self.position, EXAMPLES)
        order = np.random.default_rng(epoch).permutation(EXAMPLES)
        self.position += BATCH_SIZE
        digits = self.digits[order[start : start + BATCH_SIZE]]
        return digits, np.sort(digits)

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]
