"""Optimizers, gradient checkpointing and the loss."""
