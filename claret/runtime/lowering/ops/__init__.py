"""The lowerings of ONNX ops, with a module for each family."""
