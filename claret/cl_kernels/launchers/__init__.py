"""One function for each primitive: it picks a template and tile sizes, and records launches."""
