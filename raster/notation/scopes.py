"""`with` blocks that change how the lines inside them are traced."""

from collections.abc import Iterator
from contextlib import contextmanager

from raster.errors import RasterTypeError
from raster.ir.checks import brief
from raster.notation.trace import thread


@contextmanager
def label(text: str) -> Iterator[None]:
    """Have plans, profiles and errors show `text` for this block, in place of its file and lines.

    ```python
    import numpy as np, raster as rs

    @rs.jit
    def layer(x):
        with rs.label("activation"):
            return rs.relu(x)

    assert "at activation" in str(layer.executor(np.float32([1, -1])).plan)
    ```
    """
    if not isinstance(text, str):
        raise RasterTypeError(f"a label is a string, not {brief(text)}")
    trace = thread.trace
    if trace is None:
        yield
        return
    outer, trace.label = trace.label, text
    try:
        yield
    finally:
        trace.label = outer


@contextmanager
def untraced() -> Iterator[None]:
    """Run this block's operators and jit functions at once, even while a function is being traced.

    Their results are real arrays, so they can decide a shape. The block cannot use traced values.

    ```python
    import numpy as np, raster as rs

    @rs.jit
    def head(x):
        with rs.untraced():
            count = int(rs.sum(np.int32([1, 1])))
        return x[:count]

    assert head(np.int32([4, 5, 6])).tolist() == [4, 5]
    ```
    """
    outer, thread.trace = thread.trace, None
    try:
        yield
    finally:
        thread.trace = outer
