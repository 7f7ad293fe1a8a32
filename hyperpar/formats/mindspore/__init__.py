"""MindSpore's `.ckpt` files, read and written without MindSpore."""
