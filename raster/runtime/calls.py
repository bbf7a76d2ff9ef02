"""From a call's arguments to its launch, by one look-up."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from raster.errors import RasterTypeError
from raster.runtime.binding import Args, Binding, Kwargs, Recipe
from raster.runtime.bounded import Bounded
from raster.runtime.keys import Path as Path
from raster.runtime.keys import call_key

if TYPE_CHECKING:
    from raster.runtime.executor import Executor

_KEYS = 256  # kept for each function or executor


class Calls:
    """`build(args, kwargs)` says what calls with the same key as these arguments do. It runs once a key."""

    def __init__(self, build: Callable[[Args, Kwargs], Recipe]) -> None:
        self._build = build
        self._known: Bounded[Hashable, Binding] = Bounded(_KEYS)

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        return self._binding(args, kwargs).run(args, kwargs)

    def executor(self, args: Args, kwargs: Kwargs) -> Executor:
        """The executor that would run, with its plan set to that of these arguments."""
        binding = self._binding(args, kwargs)
        operands = binding.gather(args, kwargs, binding.allocate())
        binding.runner.latest = binding.runner.prepared_for(binding.device, operands)
        return binding.recipe.executor

    def _binding(self, args: Args, kwargs: Kwargs) -> Binding:
        try:
            key = call_key(args, kwargs)
            binding = self._known.get(key)
        except Exception as error:
            # Whatever has no key is nearly always refused here, with a better message.
            Binding(self._build(args, kwargs), args, kwargs).gather(args, kwargs, ())
            raise RasterTypeError(f"arguments must be arrays, scalars or hashable values: {error}") from error
        return binding or self._known.remember(key, Binding(self._build(args, kwargs), args, kwargs))
