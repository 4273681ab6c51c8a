"""From a model file to a replayed plan: IR, lowering, passes, scheduling, memory and the OpenCL runtime."""
