"""Matrix products and Einsum."""

from __future__ import annotations

from collections import Counter
from math import prod

import raster as rs
from raster.ir.dtypes import is_float, widen
from raster.onnx.ops.common import widened
from raster.onnx.registry import Array, op

Labels = list[str]


@op("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return a @ b


@op("Gemm", since=7)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    left = a.transpose(*range(a.ndim - 2), -1, -2) if transA and a.ndim > 1 else a
    y = rs.matmul(left, b.T if transB else b, widen(a.dtype) if is_float(a.dtype) else None)
    y = _scaled(y, alpha)
    if c is not None and beta != 0:
        y = y + _scaled(rs.broadcast_to(c, y.shape), beta)
    return y.astype(a.dtype, copy=False)


def _scaled(x: Array, factor: float) -> Array:
    if factor == 1:
        return x
    return widened(x) * (factor if is_float(x.dtype) or not factor.is_integer() else int(factor))


@op("Einsum")
def einsum(first: Array, *others: Array, equation: str) -> Array:
    """Operands are multiplied from left to right, each pair as one batched product."""
    terms, result = _parsed(equation, [x.ndim for x in (first, *others)])
    operands = [_without_repeats(x, labels) for x, labels in zip((first, *others), terms, strict=True)]
    y, labels = operands[0]
    for k, (x, own) in enumerate(operands[1:], start=2):
        y, labels = _contracted(
            y, labels, x, own, {*result, *(c for _, later in operands[k:] for c in later)}
        )
    y, labels = _summed(y, labels, set(result))
    return y.transpose([labels.index(c) for c in result]).astype(first.dtype, copy=False)


def _parsed(equation: str, ranks: list[int]) -> tuple[list[Labels], Labels]:
    """A label for each axis of each operand and of the result. Those under `...` count from the right."""

    def labels(term: str, rank: int) -> Labels:
        before, dots, after = term.partition("...")
        found = [*before, *(f".{k}" for k in range(rank - len(before + after), 0, -1) if dots), *after]
        if len(found) != rank or not all(map(str.isalpha, before + after)):
            raise ValueError(f"{term!r} in equation {equation!r} does not fit {rank} axes")
        return found

    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(ranks):
        raise ValueError(f"equation {equation!r} does not fit {len(ranks)} inputs")
    terms = [labels(term, rank) for term, rank in zip(left.split(","), ranks, strict=True)]
    counts = Counter(c for term in terms for c in term)
    if not arrow:
        right = "..." + "".join(sorted(c for c, n in counts.items() if n == 1 and c.isalpha()))
    spread = sum(c.startswith(".") for c in counts) if "..." in right else 0
    return terms, labels(right, len(right.replace("...", "")) + spread)


def _without_repeats(x: Array, labels: Labels) -> tuple[Array, Labels]:
    """The diagonal along axes that share a label."""
    distinct = list(dict.fromkeys(labels))
    if len(distinct) == len(labels):
        return x, labels
    if len(set(zip(labels, x.shape, strict=True))) != len(distinct):
        raise ValueError(f"axes of shape {x.shape} that share a label differ in size")
    shapes = [[n if c == label else 1 for c in distinct] for label, n in zip(labels, x.shape, strict=True)]
    return x[tuple(rs.arange(prod(shape)).reshape(shape) for shape in shapes)], distinct


def _summed(x: Array, labels: Labels, kept: set[str]) -> tuple[Array, Labels]:
    axes = [k for k, c in enumerate(labels) if c not in kept]
    return rs.sum(widened(x), axes) if axes else x, [c for c in labels if c in kept]


def _contracted(a: Array, of_a: Labels, b: Array, of_b: Labels, kept: set[str]) -> tuple[Array, Labels]:
    a, of_a = _summed(a, of_a, kept | set(of_b))
    b, of_b = _summed(b, of_b, kept | set(of_a))
    sizes = dict(zip(of_a, a.shape, strict=True))
    sizes |= {c: n for c, n in zip(of_b, b.shape, strict=True) if sizes.get(c, 1) == 1}
    batch, inner = ([c for c in of_a if c in of_b and (c in kept) == wanted] for wanted in (True, False))
    rows, columns = [c for c in of_a if c not in of_b], [c for c in of_b if c not in of_a]

    def matrices(x: Array, labels: Labels, down: Labels, across: Labels) -> Array:
        order = batch + down + across
        x = rs.broadcast_to(x.transpose([labels.index(c) for c in order]), [sizes[c] for c in order])
        return x.reshape(*x.shape[: len(batch)], *(prod(sizes[c] for c in part) for part in (down, across)))

    y = matrices(a, of_a, rows, inner) @ matrices(b, of_b, inner, columns)
    return y.reshape([sizes[c] for c in batch + rows + columns]), batch + rows + columns
