"""PyTorch Lightning's checkpoints."""
