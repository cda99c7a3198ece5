"""All that knows another library's internals, and every patch."""
