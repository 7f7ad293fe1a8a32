"""The `checkpoint-N` directories of transformers' Trainer."""
