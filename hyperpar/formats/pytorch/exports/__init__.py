"""What the exports to DCP and to DeepSpeed share: a checkpoint in PyTorch's terms."""
