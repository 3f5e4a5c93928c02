"""Task-independent training: the trainer, optimizer, checkpoints and search."""
