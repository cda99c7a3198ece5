"""LoRA, PVeRA and trainable token rows: the maths only, blind to format and sharding."""
