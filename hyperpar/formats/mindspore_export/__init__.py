"""Exports a checkpoint under the names that MindSpore's `load_param_into_net` looks for."""
