"""The back end for GPUs: scalar work-items in groups, which share tiles in local memory."""
