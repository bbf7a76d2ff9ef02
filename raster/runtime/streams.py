"""Which CUDA stream a call runs on, when its arrays come from several frameworks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from raster.devices.registry import open_device
from raster.runtime.frameworks import TorchKind
from raster.runtime.kinds import Kind
from raster.runtime.operands import Operand


def stream_kinds(operands: Sequence[Operand]) -> list[Kind]:
    """The kinds of the GPU arrays. The call runs on the first one's stream, which is PyTorch's if it is
    there, so that its graph capture sees the launch."""
    kinds = dict.fromkeys(operand.kind for operand in operands if operand.kind and not operand.on_host)
    return sorted(kinds, key=lambda kind: (not kind.has_streams, not isinstance(kind, TorchKind)))


@contextmanager
def one_stream(device: str, operands: Sequence[Operand]) -> Iterator[tuple[Kind | None, int]]:
    """The leading framework and its stream, which follows the other arrays' streams and then leads them."""
    kinds = stream_kinds(operands)
    if not kinds or not kinds[0].has_streams:
        yield None, 0
        return
    stream, *rest = (kind.stream_getter(device)() for kind in kinds)
    others = set(rest) - {stream}
    cuda: Any = open_device(device)
    for other in others:
        cuda.order(other, stream)
    try:
        yield kinds[0], stream
    finally:
        for other in others:
            cuda.order(stream, other)


def wait_for(name: str, stream: int) -> None:
    device: Any = open_device(name)
    if device.target.kind == "cuda":
        device.wait(stream)
    else:
        device.synchronize()
