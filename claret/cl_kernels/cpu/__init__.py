"""The back end for CPUs: wide vectors, large blocks for each work-item, and no local memory."""
