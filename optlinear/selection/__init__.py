"""Which modules are sensitive, and which get adapters."""
