"""The programs recorded from MNN, which live outside the repository in ../shared/mnn-corpus."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import raster as rs
from raster import mnn

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "mnn-corpus"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))
needs_corpus = pytest.mark.skipif(not NAMES, reason="the MNN corpus is not at ../shared/mnn-corpus")


class Case(NamedTuple):
    program: rs.Program
    arrays: dict  # the inputs, and junk in every other argument
    recorded: dict  # MNN's outputs
    tolerance: float | None  # None: bit for bit
    intended: np.ndarray | None  # for a divergent case, what its first output should be


def load(name, scratch=True):
    """With `scratch`, the tensors that are neither inputs nor outputs belong to the engine."""
    table = json.loads((FOLDER / f"{name}.json").read_text())
    with np.load(FOLDER / f"{name}.npz") as archive:
        data = dict(archive)
    visible = {*table["inputs"], *table["outputs"]}
    buffers = [
        rs.Buffer(f"t{k}", tensor["count"], tensor["dtype"], scratch and k not in visible)
        for k, tensor in enumerate(table["tensors"])
    ]
    program = rs.Program([step for entry in table["steps"] for step in _steps(entry, buffers)])
    arrays = {
        buffer.name: data.get(f"in_{buffer.name[1:]}", np.full(buffer.count, 77, buffer.dtype))
        for buffer in program.arguments
    }
    recorded = {f"t{k}": data[f"out_{k}"] for k in table["outputs"]}
    return Case(program, arrays, recorded, table["tolerance"] or None, data.get("expected"))


def _steps(entry, buffers):
    if "raster" in entry:
        return mnn.regions(entry["raster"]["regions"], buffers, buffers[entry["raster"]["output"]])
    inputs, outputs = ([buffers[k] for k in entry["loop"][key]] for key in ("inputs", "outputs"))
    return mnn.loop(entry["loop"], inputs, outputs)
