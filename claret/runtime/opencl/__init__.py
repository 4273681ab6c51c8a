"""Devices, programs and memory. Only this package imports pyopencl, and only when a device is wanted."""
