"""What the planner is told about a card, so that kernels can be built for one that is not here."""

from dataclasses import replace
from typing import NamedTuple

from raster.devices import disk
from raster.errors import RasterValueError
from raster.plan.facts import Target
from raster.plan.persistent.choices import COOPERATIVE
from raster.plan.products.cublas import FEATURE


class Architecture(NamedTuple):
    most_shared_kib: int
    processors: tuple[int, ...]  # of its common cards, and of its smallest card or MIG slice


ARCHITECTURES = {
    70: Architecture(96, (80,)),
    75: Architecture(64, (68, 40, 14)),
    80: Architecture(163, (108, 56, 14)),
    86: Architecture(99, (84, 72, 46, 28, 10)),
    87: Architecture(163, (16, 4)),
    89: Architecture(99, (142, 128, 58, 20)),
    90: Architecture(227, (132, 114, 60, 14)),
    100: Architecture(227, (148, 16)),
    103: Architecture(227, (148, 16)),
    120: Architecture(99, (188, 170, 84, 36, 20)),
    121: Architecture(99, (48,)),
}


def typical(arch: str) -> Target:
    """The largest common card of an architecture such as "sm_90"."""
    known = {f"sm_{capability}": capability for capability in ARCHITECTURES}
    if (capability := known.get(arch.removesuffix("a"))) is None:
        raise RasterValueError(f"unknown architecture {arch!r}; use one of {', '.join(known)}")
    kib, processors = ARCHITECTURES[capability]
    features = Target.features | {COOPERATIVE}
    return Target(
        "cuda", processors[0], features=features, capability=capability, most_shared_bytes=kib << 10
    )


def relatives(card: Target) -> list[Target]:
    """It and the other cards of its architecture, each with and without cuBLAS installed."""
    return [
        replace(card, processors=processors, features=card.features - {FEATURE} | library)
        for processors in dict.fromkeys((card.processors, *_common(card)))
        for library in (set[str](), {FEATURE})
    ]


def is_common(card: Target) -> bool:
    return card.processors in _common(card)


def note_planned(program_key: str, card: Target) -> None:
    """Record that a program has been precompiled for the card's relatives."""
    sizes = " ".join(map(str, {card.processors, *_common(card)}))
    disk.write("cards", (program_key, card.capability), sizes.encode())


def as_planned(program_key: str, card: Target) -> Target:
    """The card, or the next smaller one that the program was precompiled for, whose plans also run on it."""
    sizes = map(int, (disk.read("cards", (program_key, card.capability), precompiled=True) or b"").split())
    return replace(card, processors=max((n for n in sizes if n <= card.processors), default=card.processors))


def _common(card: Target) -> tuple[int, ...]:
    return ARCHITECTURES[card.capability].processors if card.capability in ARCHITECTURES else ()
