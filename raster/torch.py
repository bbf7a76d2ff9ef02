"""A jit function as a PyTorch custom op."""

import dis
import inspect
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, get_args, get_origin

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from raster.errors import RasterTypeError, RasterValueError
from raster.ir.checks import brief
from raster.notation.compute import apart, as_array
from raster.notation.jit import jit
from raster.notation.tensor import Tensor
from raster.notation.trace import current
from raster.notation.traced import Traced
from raster.notation.trees import items_of, mapped, nodes
from raster.ops.creation import zeros

__all__ = ["op"]

_EMPTY = inspect.Signature.empty
_UNSAID = (_EMPTY, Any, Tensor, Traced)  # our own arrays' classes mean a tensor too
_RETURNS = "annotate it with None, Tensor, tuple[Tensor, Tensor] or list[Tensor]"


def op(function: Callable[..., Any], name: str, mutates: Iterable[str] = ()) -> Any:
    """Register a `jit` function as the custom op `name` ("namespace::name"), and return that.

    Parameters with no annotation are tensors. `mutates` names those that the function writes.

    ```python
    import torch, raster as rs, raster.torch

    swiglu = raster.torch.op(rs.jit(lambda a, b: rs.silu(a) * b), "example::swiglu")
    a, b = torch.randn(4, 8), torch.randn(4, 8)
    torch.testing.assert_close(swiglu(a, b), torch.nn.functional.silu(a) * b)
    ```
    """
    if not callable(function):
        raise RasterTypeError(f"raster.torch.op takes a jit function, not {brief(function)}")
    if not isinstance(name, str) or not all(map(str.isidentifier, name.split("::", 1))):
        raise RasterValueError(f"an op's name must look like 'namespace::name', not {brief(name)}")
    name = name if "::" in name else f"raster::{name}"
    body = _Body(function, name, (mutates,) if isinstance(mutates, str) else tuple(mutates))
    compiled = jit(body.signed(body.trace), **getattr(function, "_options", {}))
    try:
        registered = torch.library.custom_op(name, body.signed(compiled), mutates_args=body.mutates)
    except (ValueError, NotImplementedError) as error:
        reason = str(error).partition(" The valid types")[0]  # which fill a screen
        raise RasterTypeError(f"PyTorch cannot describe {name}: {reason}") from error
    registered.register_fake(body.fake)
    return registered


class _Body:
    """The function, held to what PyTorch asks of an op: no write that it does not declare, and no alias."""

    def __init__(self, function: Callable[..., Any], name: str, mutates: tuple[str, ...]) -> None:
        self.function, self.name, self.mutates = function, name, mutates
        self.signature = _op_signature(function)
        if not any(map(_holds_tensors, (x.annotation for x in self.signature.parameters.values()))):
            raise RasterTypeError(f"{name} must take a tensor, which says where its results go")
        returns = self.signature.return_annotation
        if returns is not None and set(get_args(returns) or [returns]) != {torch.Tensor}:
            raise RasterTypeError(f"{name} cannot return {inspect.formatannotation(returns)}; {_RETURNS}")
        if unknown := [x for x in mutates if x not in self.signature.parameters]:
            raise RasterValueError(
                f"mutates names {brief(unknown[0])}, but {name} takes {', '.join(self.signature.parameters)}"
            )

    def signed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """With the op's signature, from which PyTorch takes its schema and jit the names in its errors."""

        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        call.__signature__ = self.signature  # type: ignore[attr-defined]
        return call

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        writes = current().writes
        before = writes.copy()
        returned = self.function(*args, **kwargs)
        for path, x in nodes(self.signature.bind(*args, **kwargs).arguments):
            written = isinstance(x, Traced) and writes[x.view.buffer.name] > before[x.view.buffer.name]
            if written and path[0] not in self.mutates:
                raise RasterValueError(f"{self.name} writes {path[0]!r}; name it in mutates")
        self._check_returned(returned)
        if returned is None:
            return None
        taken = [x for _, x in nodes((args, kwargs)) if isinstance(x, Traced)]

        def own(value: Any, path: Any) -> Traced:
            taken.append(apart(as_array(value), taken))
            return taken[-1]

        owned = mapped(own, returned)
        return owned if isinstance(owned, Traced) else get_origin(self.signature.return_annotation)(owned)

    def _check_returned(self, returned: Any) -> None:
        declared = self.signature.return_annotation
        if declared is None or returned is None:
            fits = declared is returned
        elif declared is torch.Tensor:
            fits = items_of(returned) is None
        else:
            fits = (
                isinstance(returned, list | tuple)
                and all(x is not None and items_of(x) is None for x in returned)
                and (get_origin(declared) is list or len(returned) == len(get_args(declared)))
            )
        if not fits:
            raise RasterTypeError(
                f"{self.name} is registered as returning {inspect.formatannotation(declared)}, but returned "
                f"{brief(returned)}; {_RETURNS}"
            )

    def fake(self, /, *args: Any, **kwargs: Any) -> Any:
        """Results of the right shapes, from a trace on stand-ins. Nothing is planned or run."""
        # A trace holds for one set of sizes, so int() makes torch.compile guard on each symbolic one.
        given = mapped(_concrete, (args, kwargs))
        floats = {path: x for path, x in nodes(given) if isinstance(x, float)}
        traced = []

        def probe(numbers: Sequence[Any]) -> None:
            run_time = dict(zip(floats, numbers, strict=True))

            def stand_in(x: Any, path: Any) -> Any:
                if isinstance(x, torch.Tensor):
                    return zeros(tuple(map(int, x.shape)), x.dtype)
                return run_time.get(path, x)

            args, kwargs = mapped(stand_in, given)
            traced.append(self.trace(*args, **kwargs))

        with unset_fake_temporarily():  # tensors that the function captures are real
            jit(probe).executor(list(floats.values()))
        tensors = [x for _, x in nodes(given) if isinstance(x, torch.Tensor)]
        like = next((x for x in tensors if x.device.type != "cpu"), tensors[0])
        if traced[0] is None:
            return None
        return mapped(lambda x, _: like.new_empty(x.shape, dtype=getattr(torch, x.dtype.name)), traced[0])


def _concrete(value: Any, path: Any) -> Any:
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(value)](value) if type(value) in kinds else value


def _holds_tensors(annotation: Any) -> bool:
    return annotation is torch.Tensor or any(map(_holds_tensors, get_args(annotation)))


def _op_signature(function: Callable[..., Any]) -> inspect.Signature:
    """With every annotation that PyTorch needs for a schema."""
    signature = inspect.signature(function, eval_str=True)
    returns = signature.return_annotation
    return signature.replace(
        parameters=[x.replace(annotation=_annotation_of(x)) for x in signature.parameters.values()],
        return_annotation=_returns_of(function) if returns in _UNSAID else returns,
    )


def _annotation_of(parameter: inspect.Parameter) -> Any:
    if parameter.annotation not in _UNSAID:
        return parameter.annotation
    if parameter.default is _EMPTY:
        return torch.Tensor
    return torch.Tensor | None if parameter.default is None else type(parameter.default)


def _returns_of(function: Callable[..., Any]) -> Any:
    """A schema is fixed before any call can be traced, so this reads the function's return statements."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return torch.Tensor
    returned = [
        step if step.opname == "RETURN_CONST" else before
        for before, step in pairwise(dis.get_instructions(code))
        if step.opname.startswith("RETURN_")
    ]
    for step in returned:
        if step.opname == "BUILD_TUPLE" and step.argval > 1:
            return tuple[(torch.Tensor,) * step.argval]  # type: ignore[misc]
        if step.opname in ("BUILD_TUPLE", "BUILD_LIST"):
            return list[torch.Tensor]
    return None if all(x.opname.endswith("_CONST") and x.argval is None for x in returned) else torch.Tensor
