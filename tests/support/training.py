"""Stops and resumes a training run of any framework, and compares it with an unbroken one."""

import numpy as np

import hyperpar as hp

VOCABULARY, LENGTH, WIDTH, BATCH_SIZE = 11, 6, 8, 4
SAVED_STEP, LAST_STEP = 5, 9
_EXAMPLES = 3 * BATCH_SIZE  # the save falls inside an epoch, and another epoch starts after it


class Loader:
    """Shuffles anew for each epoch. A fresh one has no order yet."""

    def __init__(self, seed):
        self.examples = np.random.default_rng(0).integers(VOCABULARY, size=(_EXAMPLES, LENGTH), dtype=np.int32)
        self.generator, self.unread = np.random.default_rng(seed), None

    def __next__(self):
        if self.unread is None or not len(self.unread):
            self.unread = self.generator.permutation(_EXAMPLES)
        tokens, self.unread = self.examples[self.unread[:BATCH_SIZE]], self.unread[BATCH_SIZE:]
        return tokens, np.sort(tokens)

    def state_dict(self):
        return {"generator": self.generator.bit_generator.state, "unread": self.unread}

    def load_state_dict(self, state):
        self.generator.bit_generator.state, self.unread = state["generator"], state["unread"]


def check_resumes_exactly(directory, build, train_step):
    """`build(seed)` makes a state. `train_step(state)` returns the next one, and numbers that depend on all of it."""

    def fresh(seed):
        return {**build(seed), "progress": {"steps": 0, "history": []}}

    def train(state, start, checkpoints=None):
        for step in range(start + 1, LAST_STEP + 1):
            progress = state.pop("progress")
            state, numbers = train_step(state)
            assert np.isfinite(numbers[0]), numbers
            progress["steps"] += 1
            progress["history"].append([float(number).hex() for number in numbers])
            state["progress"] = progress
            if checkpoints is not None:
                checkpoints.maybe_save(step, state)
        return state["progress"]

    def resume(ignore=()):
        with hp.Checkpointer(directory) as checkpoints:
            resumed = checkpoints.resume(fresh(seed=2), ignore=ignore)
        assert resumed.step == SAVED_STEP
        return train(resumed.state, resumed.step)

    unbroken = train(fresh(seed=1), 0)
    with hp.Checkpointer(directory, every_steps=SAVED_STEP) as checkpoints:
        assert train(fresh(seed=1), 0, checkpoints) == unbroken, "saving changed the run"
    resumed = resume()
    assert resumed == unbroken, f"resumed: {resumed}\nunbroken: {unbroken}"
    for part in fresh(seed=1):
        assert resume(ignore=[part]) != unbroken, f"the comparison does not notice the loss of {part!r}"
