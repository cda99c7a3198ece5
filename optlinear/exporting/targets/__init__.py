"""One writer for each kind of server, and what the writers share."""
