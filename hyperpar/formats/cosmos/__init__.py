"""Cosmos directories: a `torch.save` file for each key and model-parallel rank."""
