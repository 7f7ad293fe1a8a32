"""The names under which every tool's training run is shown. They are those that a state of hyperpar's would have.

A strict load must take the model and the optimizer. A format marks the rest as optional, since the user never chose it.
"""

MODEL = "model"
OPTIMIZER = "optimizer"
SCHEDULER = "scheduler"
SCALER = "scaler"
"""The loss scaler of training in float16."""
STEP = "step"
"""The number of updates."""
EPOCH = "data.epoch"
"""The number of epochs that have been finished."""
BATCHES = "data.batches"
"""The number of batches that each rank has taken in the current epoch."""
EPOCH_SAMPLES = "data.epoch_samples"
"""The number of samples that all ranks together have taken in the current epoch."""
SAMPLES = "data.samples"
"""The number of samples that all ranks together have taken since the run began."""
LOADER = "data.loader"
"""The `state_dict` of a data loader, if the tool saves one."""
TRAINER = "trainer"
"""Whatever else the tool keeps for itself, under its own names."""
