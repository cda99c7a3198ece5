"""From a model without weights to a frozen one: decide, read, encode, install, then the post-init step."""
