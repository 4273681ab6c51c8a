"""Models together with the way into their inputs, and the way back into files."""
