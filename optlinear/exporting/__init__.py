"""Writing a model for other programs: merged checkpoints, and folders for servers."""
