"""What the rule providers for Flax and MindSpore have in common. It is not a plugin, and imports no framework.

A provider finds its framework's standard layers among a request's tensors, and says which changes would give each one
PyTorch's conventions. This package keeps the changes that suit the checkpoint, and turns them into rules.
"""
