"""Loading. The steps are in these files, in order:

1. `request`: the state is captured, and the checkpoint is opened.
2. `adapting`: another tool's optimizer is shown under hyperpar's names.
3. `planning`: the state is completed and matched, and the rank's reads are planned.
4. `verdict`: the ranks pool what they found, and decide whether the state fits.
5. `executor`: the data is read. Nothing has changed before this.

`load` runs these steps on all ranks together, and then rebuilds the state.
"""
