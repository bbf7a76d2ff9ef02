"""An ONNX backend: a whole graph runs as one fused program. It needs the `onnx` extra."""

from raster.onnx.backend import PreparedModel, is_compatible, prepare, run_model, run_node, supports_device

__all__ = ["PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]
