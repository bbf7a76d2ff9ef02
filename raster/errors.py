"""Every error that raster raises on purpose is a RasterError and also the builtin a caller would catch."""


class RasterError(Exception):
    """The base of every error that raster raises on purpose."""


class UnsupportedError(RasterError, NotImplementedError):
    """A device is missing, or lacks a feature that the program needs."""


class RasterValueError(RasterError, ValueError):
    pass


class RasterTypeError(RasterError, TypeError):
    pass


class RasterIndexError(RasterError, IndexError):
    pass


class RasterMemoryError(RasterError, MemoryError):
    pass


class DeviceError(RasterError, RuntimeError):
    """A driver failed, or a device was lost."""
