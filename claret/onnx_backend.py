"""claret as an ONNX backend. The module itself can be passed wherever one is expected."""

from claret.session.serving.onnx_backend import Backend

is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]
