"""Small helpers that know nothing of models: checking a setting, byte counts, and scoped values."""
