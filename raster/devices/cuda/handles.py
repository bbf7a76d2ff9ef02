"""Driver objects that Python owns.

The garbage collector may strike during the caller's capture, which destroying one would spoil. So dropping
one only leaves a note, for the next time that something is made.
"""

from collections.abc import Callable
from contextlib import suppress
from ctypes import c_void_p

from raster.devices.cuda import driver

KEPT_UNASKED = 512
_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class _Owned(c_void_p):
    note: Callable[[int | None], None]

    def __del__(self) -> None:
        self.note(self.value)


class Handles:
    """Those of one context, which must be current."""

    def __init__(self) -> None:
        # Graphs go before the modules that hold their kernels.
        self._dropped: dict[str, list[int | None]] = {
            name: [] for name in ("cuGraphExecDestroy", "cuGraphDestroy", "cuModuleUnload")
        }

    def own(self, handle: int, destroy: str) -> c_void_p:
        owned = _Owned(handle)
        owned.note = self._dropped[destroy].append
        return owned

    def destroy_dropped(self) -> None:
        with driver.relaxed():
            for destroy, handles in self._dropped.items():
                with suppress(IndexError):
                    while True:
                        driver.call(destroy, c_void_p(handles.pop()))


class Function:
    """A loaded kernel. It is unloaded some time after its last reference goes."""

    def __init__(self, context: c_void_p, handles: Handles, cubin: bytes, shared_bytes: int) -> None:
        self._context = context
        self.may_unload = [True]  # until it is emptied; a launch tests it more cheaply than an attribute
        handles.destroy_dropped()
        with driver.relaxed():
            self._module = handles.own(driver.query("cuModuleLoadData", c_void_p, cubin), "cuModuleUnload")
            self.handle = c_void_p(
                driver.query("cuModuleGetFunction", c_void_p, self._module, b"raster_kernel")
            )
            if shared_bytes:
                driver.call("cuFuncSetAttribute", self.handle, _DYNAMIC_SHARED_BYTES, shared_bytes)

    def launched_on(self, stream: int) -> None:
        """Asking whether a stream is being captured slows a launch, so the first kernels are kept unasked."""
        with driver.current(self._context):
            if len(_kept) < KEPT_UNASKED or driver.capturing(stream):
                self.captured_on(stream)

    def captured_on(self, stream: int) -> None:
        """A caller's graph may be replayed at any time, so then it stays for good."""
        if stream not in own_streams:
            _kept.add(self)
            self.may_unload.clear()


own_streams: set[int] = set()  # whose graphs are destroyed at once
_kept: set[Function] = set()
