"""Memory estimates from a config alone."""
