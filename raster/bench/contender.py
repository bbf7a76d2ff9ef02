"""Whatever gets timed, ours or a peer, and the check that comes first."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raster.bench.case import Case, Positions
from raster.bench.inputs import Input
from raster.bench.timing import Timing, time_calls
from raster.errors import RasterError


class WrongResultError(RasterError):
    pass


class Contender(ABC):
    name: str
    device: str
    called_cublas = False  # whether raster's plan did, in the latest measurement

    @abstractmethod
    def load(self, source: Input) -> Any:
        """The input as an array on the device."""

    @abstractmethod
    def bind(self, case: Case, inputs: Sequence[Any]) -> Callable[[], Any]:
        """The call to time."""

    @abstractmethod
    def wait(self, result: Any) -> None: ...

    @abstractmethod
    def is_dense(self, result: Any) -> bool: ...

    @abstractmethod
    def pick(self, result: Any, positions: Positions) -> NDArray[Any]:
        """Some elements of a dense result, on the host."""

    @staticmethod
    def calls_cublas(case: Case, inputs: Sequence[Any]) -> bool:
        """Whether raster's plan does. Ask after the first call, which may tune it."""
        return False

    def release(self) -> None:  # noqa: B027
        """Hand pooled memory back, for the next contender to use."""

    def inputs(self, case: Case) -> list[Any]:
        return [self.load(source) for source in case.inputs]

    def measure(self, case: Case, inputs: Sequence[Any] | None = None) -> Timing:
        """Check the result, and only then time the call. Raises WrongResultError."""
        self.called_cublas = False
        inputs = self.inputs(case) if inputs is None else inputs
        call = self.bind(case, inputs)
        self.check(case, call())
        self.called_cublas = self.device.startswith("cuda") and self.calls_cublas(case, inputs)
        return self.time(call)

    def time(self, call: Callable[[], Any]) -> Timing:
        return time_calls(call, self.wait)

    def check(self, case: Case, result: Any) -> None:
        if tuple(result.shape) != case.shape:
            raise WrongResultError(f"the result has shape {tuple(result.shape)}, not {case.shape}")
        if not self.is_dense(result):
            raise WrongResultError("the result is not dense in C order")
        positions, expected = case.samples
        found = self.pick(result, positions)
        if found.dtype != case.dtype:
            raise WrongResultError(f"the result has dtype {found.dtype}, not {case.dtype}")
        close = np.isclose(found.astype(float), expected.astype(float), case.tolerance, case.tolerance)
        if not close.all():
            first = int(close.argmin())
            where = [int(x) for x in np.unravel_index(positions[first], case.shape)]
            raise WrongResultError(
                f"{np.count_nonzero(~close)} of {len(close)} checked elements are wrong; "
                f"{where} is {found[first]}, not {expected[first]}"
            )
