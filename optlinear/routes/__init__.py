"""Cheaper ways to the same result, and the table that chooses among them."""
