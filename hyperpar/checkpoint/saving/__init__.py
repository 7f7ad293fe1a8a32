"""Saving. The steps are in these files, in order:

1. `request`: the state becomes leaves.
2. `preparing`: the rules are applied, and the ranks agree on a write plan.
3. `staging` or `streams`: the tiles' bytes are copied aside, or are taken from the live tensors.
4. `committing`: each rank writes, and rank 0 commits. `background` does this while training goes on.

`saver` owns a sequence of saves, and `pending` sees that none is lost in silence.
"""
