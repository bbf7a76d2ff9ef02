"""Whether a call's values suit the program's buffers. Nothing here writes anything."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from raster.devices.registry import ANY_MANAGER, is_managed
from raster.errors import RasterTypeError, RasterValueError, UnsupportedError
from raster.ir.dtypes import BOOL, DType, is_float
from raster.ir.views import Buffer
from raster.runtime.aliasing import overlaps_itself
from raster.runtime.kinds import describe
from raster.runtime.operands import Operand, host_operand

SCALARS = (bool, int, float, np.generic)


def check_names(given: Collection[str], expected: Collection[str], constants: Collection[str]) -> None:
    missing = [name for name in expected if name not in given]
    unknown = [name for name in given if name not in expected]
    if bound := [name for name in unknown if name in constants]:
        raise RasterTypeError(f"buffer {bound[0]!r} is a constant of this executor; leave it out of the call")
    problems = [f"no array was given for buffer {listed(missing)}"] if missing else []
    problems += [f"the program takes no buffer {listed(unknown)}"] if unknown else []
    if problems:
        raise RasterTypeError(f"{'; '.join(problems)} (it takes {listed(expected) or 'none'})")


def listed(names: Collection[str], limit: int = 12) -> str:
    shown = ", ".join(map(repr, list(names)[:limit]))
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown


def checked_operand(buffer: Buffer, value: Any, written: bool) -> Operand:
    label = f"buffer {buffer.name!r}"
    if isinstance(value, SCALARS):
        if written:
            raise RasterTypeError(f"{label} is written, so it needs an array and not the scalar {value!r}")
        operand = host_operand(scalar_array(value, buffer.dtype, label))
    else:
        operand = value if isinstance(value, Operand) else describe(value, label)
    if operand.dtype != buffer.dtype:
        raise RasterTypeError(f"{label} is {buffer.dtype}, but its array is {operand.dtype}")
    if operand.size != buffer.count:
        raise RasterValueError(
            f"{label} has {buffer.count} elements, but its array has {operand.size} (shape {operand.shape})"
        )
    if written and operand.frozen:
        raise RasterValueError(f"{label} is written, but its array is {operand.frozen}")
    if written and overlaps_itself(operand):
        raise RasterValueError(
            f"{label} is written, but its array overlaps itself "
            f"(shape {operand.shape}, byte strides {operand.strides})"
        )
    if not operand.on_host and not operand.aligned:
        raise UnsupportedError(f"{label} is on {operand.device!r} and not aligned to its item size")
    return operand


def scalar_array(value: Any, dtype: DType, label: str) -> Any:
    """A Python scalar takes the dtype if that loses no more than rounding; a NumPy scalar must have it."""
    if not isinstance(value, bool | int | float):
        if value.dtype != dtype:
            raise RasterTypeError(f"{label} is {dtype}, but its scalar is {value.dtype}")
        return np.array(value)
    if isinstance(value, float) and not is_float(dtype):
        raise RasterTypeError(f"{label} is {dtype}, but its scalar is the float {value!r}")
    try:
        if dtype == BOOL and value not in (0, 1):
            raise OverflowError
        with np.errstate(over="ignore"):
            return np.array(float(value) if is_float(dtype) else value, dtype)
    except OverflowError:
        raise RasterValueError(f"{label} is {dtype}, which cannot hold {value!r}") from None


def choose_device(requested: str, operands: Iterable[tuple[str, Operand]]) -> str:
    """Where a call runs, given its arrays and their labels."""
    places: dict[str, str] = {}
    for label, operand in operands:
        places.setdefault(operand.device, label)
    if (label := places.pop(ANY_MANAGER, "")) and not any(map(is_managed, (requested, *places))):
        raise RasterValueError(f"{label} is a kp tensor, which cannot tell its manager; pass device=manager")
    gpus: Mapping[str, str] = {d: label for d, label in places.items() if d not in ("cpu", "reference")}
    if len(gpus) > 1:
        (a, first), (b, second) = list(gpus.items())[:2]
        raise RasterValueError(f"{first} is on {a!r} but {second} is on {b!r}; move one with rs.to_device")
    if requested == "auto":
        return next(iter(gpus), "reference" if "reference" in places else "cpu")
    for device, label in gpus.items():
        if device != requested:
            raise RasterValueError(
                f"{label} is on {device!r}, but the program runs on {requested!r}; move it with rs.to_device"
            )
    return requested
