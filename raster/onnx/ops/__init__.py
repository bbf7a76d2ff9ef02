"""ONNX's ops in the notation. Those that ONNX defines by a function body are expanded instead."""

from raster.onnx.ops import (  # noqa: F401 (each registers its ops)
    control,
    creation,
    elementwise,
    indexed,
    layout,
    normalisations,
    products,
    quantisation,
    recurrent,
    reductions,
    resize,
    windows,
)
