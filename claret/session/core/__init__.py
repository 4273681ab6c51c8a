"""Session, and what every other folder builds on: its core, input checks, weights and export."""
