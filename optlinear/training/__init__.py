"""What makes training right: gradients through checkpoints, the KL, optimizers, and checks of a run."""
