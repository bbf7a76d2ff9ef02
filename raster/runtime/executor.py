"""Running a program on a device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raster.devices.registry import open_device, resolve
from raster.errors import DeviceError, RasterTypeError, RasterValueError, UnsupportedError
from raster.ir.checks import flag
from raster.ir.program import Program, as_program
from raster.runtime.arguments import SCALARS, check_names, checked_operand, choose_device
from raster.runtime.arrays import DeviceArray
from raster.runtime.binding import Recipe
from raster.runtime.calls import Calls
from raster.runtime.immutable import immutable_whole, shared_copy
from raster.runtime.keys import BUFFERS
from raster.runtime.transfer import to_device

if TYPE_CHECKING:
    from raster.plan.report import Plan
    from raster.runtime.profile import Profile


class Executor:
    """Runs a Program, a Loop, a command or a list of them. Call it with one array for each buffer, by name.

    `device="auto"` is wherever the arrays are. `constants` binds copies of arrays that are only read, which
    the call then leaves out. `deterministic=True` gives the same bits on every run.
    `precision="reduced"` lets float32 products and convolutions round their inputs for tensor cores.
    `tune="normal"` times the best few schedules at the first call and `"wide"` all, once for each machine.

    ```python
    import numpy as np, raster as rs

    x, y = rs.Buffer("x", 6, "float32"), rs.Buffer("y", 6, "float32")
    transpose = rs.Executor(rs.Region(y.view(3, 2), x.view(2, 3).T))
    result = np.empty((3, 2), np.float32)
    transpose(x=np.arange(6, dtype=np.float32), y=result)
    assert result.tolist() == [[0, 3], [1, 4], [2, 5]]
    ```
    """

    def __init__(
        self,
        program: Any,
        device: str = "auto",
        *,
        constants: Mapping[str, Any] | None = None,
        tune: str = "none",
        deterministic: bool = False,
        precision: str = "full",
    ) -> None:
        program = as_program(program)
        _check_option("tune", tune, ("none", "normal", "wide"))
        _check_option("precision", precision, ("full", "reduced"))
        device = device if isinstance(device, str) and device == "auto" else resolve(device)
        bound = _bind(program, {} if constants is None else constants, device)
        reduced = precision == "reduced"
        from raster.runtime.runner import Runner  # slow to import; opening a device does it

        self._runner = Runner(program, device, bound, flag(deterministic, "deterministic"), reduced, tune)
        self._calls = Calls(self._recipe, BUFFERS)

    def __call__(self, /, **arrays: Any) -> None:
        self._calls.enter((), arrays)

    def profile(self, /, **arrays: Any) -> Profile:
        """Run one call, and print the device's time for each launch and each op.

        The result prints the same, and `.save(path)` writes it as a Chrome trace.
        """
        return self._calls.profile((), arrays)

    @property
    def program(self) -> Program:
        return self._runner.program

    @property
    def plan(self) -> Plan:
        """The latest call's launches; before any, those for dense, separate arrays. Print it to read them."""
        runner = self._runner
        if runner.latest is not None:
            return runner.latest.plan
        constants = runner.operands_of_constants()
        return runner.prepared(choose_device(runner.device, constants), None).plan

    def __repr__(self) -> str:
        return f"<Executor of {len(self.program.steps)} steps on {self._runner.device!r}>"

    def _recipe(self, args: tuple[Any, ...], arrays: dict[str, Any]) -> Recipe:
        constants = self._runner.constants
        expected = dict.fromkeys(b.name for b in self.program.arguments if b.name not in constants)
        check_names(arrays, expected, constants)
        return Recipe(self, {name: (name,) for name in arrays})


def _check_option(name: str, value: Any, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise RasterValueError(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}")


def _bind(program: Program, constants: Mapping[str, Any], device: str) -> dict[str, DeviceArray]:
    if not isinstance(constants, Mapping):
        raise RasterTypeError(
            f"constants must map buffer names to arrays, not be a {type(constants).__name__}"
        )
    buffers = {buffer.name: buffer for buffer in program.arguments}
    operands = {}
    for name, value in constants.items():
        if name not in buffers:
            raise RasterTypeError(f"the program takes no buffer {name!r}, so that cannot be a constant")
        if name in program.written:
            raise RasterValueError(f"the program writes buffer {name!r}, so that cannot be a constant")
        operands[name] = checked_operand(buffers[name], value, written=False)
    device = choose_device(device, ((f"constant {name!r}", operand) for name, operand in operands.items()))
    device = "cpu" if device == "reference" else device
    return {
        name: _copy_of(operands[name].owner if isinstance(value, SCALARS) else value, device)
        for name, value in constants.items()
    }


def _copy_of(array: Any, device: str) -> DeviceArray:
    whole = immutable_whole(array)
    return to_device(array, device) if whole is None else shared_copy(whole, device)


def supports(program: Any, device: str) -> bool:
    """Whether the device is here and can run the program. Nothing is compiled or run.

    ```python
    import raster as rs

    x = rs.Buffer("x", 8, "float64")
    assert rs.supports(rs.Unary("tanh", x.view(), x.view()), "cpu")
    ```
    """
    program = as_program(program)
    try:
        if device != "reference":
            open_device("cpu" if device == "auto" else resolve(device))
            Executor(program, device).plan  # noqa: B018 - planning is the test
    except (UnsupportedError, DeviceError):
        return False
    return True
