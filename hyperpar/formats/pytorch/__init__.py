"""What PyTorch writes, read and written without PyTorch."""
