"""Training: the session, its step graph, losses, optimizers, metrics and the fit loop."""
