"""TRL's trainers: their reference model, and the weights that they send to vLLM."""
