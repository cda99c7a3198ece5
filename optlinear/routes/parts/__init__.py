"""Fused parts: norms, projections, rotary embeddings and gates, each recognised by what its code does."""
