"""Ready rules for the models of transformers. Importing this module imports neither transformers nor PyTorch."""
