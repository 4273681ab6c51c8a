"""`claret.nn`: the one language of networks, losses and optimizers."""
