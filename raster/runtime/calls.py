"""From a call's arguments to its launch, by one look-up at most."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from raster.errors import RasterTypeError
from raster.runtime.binding import Args, Binding, Kwargs, Recipe
from raster.runtime.bounded import Bounded
from raster.runtime.keys import TRACED, Keys

if TYPE_CHECKING:
    from raster.runtime.executor import Executor
    from raster.runtime.fastpath import Entries, Entry
    from raster.runtime.profile import Profile

_KEYS = 256  # kept for each function or executor


class Calls:
    """`build(args, kwargs)` says what calls with the same key as these arguments do. It runs once a key.

    The caller passes a plain tuple and a plain dict, as `*args` and `**kwargs` give them.
    """

    def __init__(self, build: Callable[[Args, Kwargs], Recipe], keys: Keys = TRACED) -> None:
        self._build, self._keys = build, keys
        self._known: Bounded[Hashable, tuple[Binding, Entries]] = Bounded(_KEYS)
        # Runs a call. Testing for the latest key costs half as much as making one, so that comes first.
        self.enter: Entry = self._look_up

    def executor(self, args: Args, kwargs: Kwargs) -> Executor:
        """The executor that would run, with its plan set to that of these arguments."""
        binding, _ = self._find(args, kwargs)
        operands = binding.gather(args, kwargs, binding.allocate())
        binding.runner.latest = binding.runner.prepared_for(binding.device, operands)
        return binding.recipe.executor

    def profile(self, args: Args, kwargs: Kwargs) -> Profile:
        """Run the call, and print where its time goes."""
        from raster.runtime.profile import profiled  # slow to import

        return profiled(self._find(args, kwargs)[0], args, kwargs)

    def _look_up(self, args: Args, kwargs: Kwargs) -> Any:
        direct, self.enter = self._find(args, kwargs)[1]
        return direct(args, kwargs)

    def _find(self, args: Args, kwargs: Kwargs) -> tuple[Binding, Entries]:
        failure = None
        try:
            key = self._keys.of_call(args, kwargs)
            if found := self._known.get(key):
                return found
        except Exception as error:
            failure = error  # what has no key is nearly always refused below, with a better message
        binding = Binding(self._build(args, kwargs), args, kwargs)
        if failure is not None:
            binding.gather(args, kwargs, binding.allocate())
            raise RasterTypeError(f"arguments must be arrays, scalars or hashable: {failure}") from failure
        from raster.runtime.fastpath import entries  # slow to import; opening a device does it

        return self._known.remember(key, (binding, entries(binding, self._keys, args, kwargs, self._look_up)))
