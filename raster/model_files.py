"""What `raster explain`, `run` and `compile` do with an .onnx file."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from raster import files
from raster.errors import RasterMemoryError, RasterValueError, UnsupportedError

if TYPE_CHECKING:
    from raster.onnx import PreparedModel


def is_model(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def add_inputs(parser: argparse.ArgumentParser) -> None:
    """For a command that needs only a model's shapes."""
    parser.add_argument(
        "--inputs", type=Path, metavar="IN.npz", help="for a model, whose open sizes are otherwise 1"
    )


def prepared(path: Path, device: str, **options: Any) -> PreparedModel:
    try:
        from raster.onnx import prepare
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"{path} needs the onnx extra: pip install 'rasterloop[onnx]'") from error
    return prepare(path, device, **options)


def read_inputs(model: PreparedModel, path: Path | None) -> dict[str, NDArray[Any]]:
    dtypes = {x.name: x.dtype for x in model.inputs}
    given = files.read_npz(path) if path else {}
    return {name: files.as_saved(array, dtypes.get(name)) for name, array in given.items()}


def with_stand_ins(model: PreparedModel, given: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The inputs, with zeros for those that are missing. A size that the model leaves open is 1."""
    inputs = dict(given)
    for x in model.inputs:
        if x.name in given:
            continue
        if x.shape is None:
            raise RasterValueError(f"the model gives input {x.name!r} no shape; pass it with --inputs")
        try:
            inputs[x.name] = np.zeros([1 if isinstance(n, str) else n for n in x.shape], x.dtype)
        except (MemoryError, ValueError) as error:
            raise RasterMemoryError(f"no memory for input {x.name!r} of shape {x.shape}") from error
    return inputs
