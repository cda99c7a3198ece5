"""Reading tensors by rows, writing them safely, PEFT's files, and merging."""
