"""The network architectures of the pretrained models."""
