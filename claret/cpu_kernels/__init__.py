"""Vectorised numpy kernels: the fallback, and the reference that the OpenCL kernels are compared with."""
