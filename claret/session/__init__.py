"""What users call: sessions, losses, optimizers and the command line."""
