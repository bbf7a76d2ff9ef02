"""Which kernels may take a product on a GPU, and in what stages."""

from collections.abc import Callable, Iterable, Iterator

from raster.plan.convolutions import choices as convolutions
from raster.plan.facts import Options, Target
from raster.plan.folds.choices import serial
from raster.plan.folds.stages import in_parts, in_stages
from raster.plan.launches import Schedule
from raster.plan.nodes import Node
from raster.plan.products import cublas, tensor_cores, wgmma
from raster.plan.products import direct as product_direct
from raster.plan.products import tiles as product_tiles
from raster.plan.products.direct import DirectProduct
from raster.plan.products.order import in_lookup_order
from raster.plan.products.packing import packed_sides
from raster.plan.products.precision import reduced
from raster.plan.products.recognise import Product, as_product, product_of, remembered
from raster.plan.products.splitting import in_two_launches
from raster.plan.products.tiles import TiledProduct


@remembered
def _in_registers(product: Product, target: Target) -> list[DirectProduct | TiledProduct]:
    direct, tiled = (
        list(product_direct.candidates(product, target)),
        product_tiles.candidates(product, target),
    )
    # Where even the best tiles leave most processors idle, threads that share k are done sooner.
    # A long k is split across launches instead.
    idle = any(2 * best.groups(product.node) <= target.processors for best in tiled[:1])
    shares_k = product.k.size < _LONG_K and any(best.slices >= _MANY_SLICES for best in direct[:1])
    suits = product_direct.suits(product) and (idle or not product_direct.takes_many_loads(product))
    return [*direct, *tiled] if suits or (idle and shares_k) else [*tiled, *direct]


# Best first. Each family lists its schedules for a product, best first, and none for one it does not suit.
_FAMILIES: tuple[Callable[[Product, Target], Iterable[Schedule]], ...] = (
    convolutions.schedules,
    cublas.ahead,
    wgmma.schedules,
    tensor_cores.candidates,
    _in_registers,
    cublas.behind,
)
_WORTH_COMPILING = 1 << 18  # multiplications; the plain fold does fewer in about the time of a launch
_LONG_K = 1024  # terms to a thread or a tile; fewer are done before a second launch could start
_SHORTEST_PART = 256
_MANY_SLICES = 8
_LONGEST_WHOLE = 1 << 16  # terms; CUDA limits no loop, so up to here only idle processors split k
_DIRECT_WAIT = 8  # a term takes the direct product this much longer, since it waits for each turn's loads


def candidates(node: Node, target: Target, others: Iterable[Schedule]) -> Iterator[Schedule]:
    """The product kernels that can run a simplified node, in order among the `others` that can."""
    product = as_product(node)
    if product is None:
        yield from others
    elif _is_small(product):
        yield from others
        yield from _kernels(product, target)
    else:
        yield from _kernels(product, target)
        yield from others


def stages(node: Node, target: Target) -> list[Node] | None:
    """The nodes that run a simplified product, or None to leave it to be staged like any other fold."""
    product = as_product(node)
    if target.kind == "cpu":
        packed = packed_sides(product, target) if product else None
        return packed and [stage for part in packed for stage in in_stages(part, target)]
    if product is None or _is_small(product):
        return _gathered_fold(node, target) if node.lookups else None
    if convolved := convolutions.stages(product, target):
        return convolved
    if not node.lookups and (packed := packed_sides(product, target)):  # gathered: split or copied, not both
        *copies, last = packed
        return [*copies, *(_split(product_of(last), target) or [last])]
    if split := _split(product, target):
        return split
    if not any(_kernels(product, target)):
        return None
    return in_lookup_order(product) or packed_sides(product, target) or [node]


def _gathered_fold(node: Node, target: Target) -> list[Node] | None:
    """Two launches for a fold with lookups, where it would otherwise take a third for a remainder."""
    split = in_stages(node, target)
    if len(split) <= 2:
        return None
    return _short_enough(in_two_launches(node, split, split[-1].fold_steps), target)


def _split(product: Product, target: Target) -> list[Node] | None:
    """The product in parts of k, if that is too long for a thread or would leave processors idle."""
    node = product.node
    if (needed := serial(node, target).parts) > 1 and not _stays_whole(product, target):
        parts = max(needed, _parts_to_fill(product, target))
        split = _short_enough(in_parts(node, parts), target)
        return _short_enough(in_two_launches(node, split, parts), target)
    if (parts := _parts_to_fill(product, target)) > 1 and any(_kernels(product, target)):
        split = in_parts(node, parts)
        if len(split) == 2 or not node.lookups:  # a gathered product never spends a launch on a remainder
            return _short_enough(split, target)
    return None


def at_precision(node: Node, target: Target, options: Options) -> Node:
    """The simplified node, with its factors rounded if it is a product that may and should have them so."""
    product = as_product(node) if options.reduced_precision else None
    return node if product is None or _is_small(product) else reduced(product, target)


def _stays_whole(product: Product, target: Target) -> bool:
    """Parts of a product that fills the device would only cost scratch, several times its result's size."""
    return target.kind == "cuda" and product.k.size <= _LONGEST_WHOLE and _parts_to_fill(product, target) == 1


def _parts_to_fill(product: Product, target: Target) -> int:
    """Into how many parts to split k, where the outputs alone would leave processors idle."""
    if product.node.store.storage.history:  # the loop takes far longer, and its launches should not vary
        return 1
    for fastest in wgmma.schedules(product, target)[:1]:
        return wgmma.parts_to_fill(fastest, product.node)
    is_short = product.k.size < _LONG_K
    if is_short and not product_direct.suits(product) and product_tiles.serve(product, target):
        return 1  # tiles would not split it, nor would the direct product's threads that share k
    for best in _in_registers(product, target)[:1]:
        groups, terms = best.groups(product.node), product.k.size
        if isinstance(best, DirectProduct):
            terms = terms * _DIRECT_WAIT // best.slices
        if groups < target.processors and terms >= _LONG_K:
            return min(2 * target.processors // groups, terms // _SHORTEST_PART)
    return 1


def _short_enough(split: list[Node], target: Target) -> list[Node]:
    """The nodes of a split product, with any that is still too long for a thread cut again."""
    found = []
    for node in split:
        too_long = serial(node, target).parts > 1
        found += (stages(node, target) or in_stages(node, target)) if too_long else [node]
    return found


def _kernels(product: Product, target: Target) -> Iterator[Schedule]:
    return (schedule for family in _FAMILIES for schedule in family(product, target))


def _is_small(product: Product) -> bool:
    return product.multiplications < _WORTH_COMPILING
