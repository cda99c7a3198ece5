"""What a user does to a live model: adding, loading, switching, merging and describing adapters."""
