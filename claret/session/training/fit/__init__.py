"""The epochs of `fit`: batches, the loop and its history."""
