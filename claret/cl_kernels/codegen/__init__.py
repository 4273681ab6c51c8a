"""Turns strided views and fused expressions into the macros that the .cl templates expect."""
