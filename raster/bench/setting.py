"""What a device gets from the benchmark: its sizes, where its peers run, and its goals."""

from collections.abc import Mapping
from dataclasses import dataclass

import raster as rs
from raster.bench.case import Workload
from raster.devices.registry import open_device

FULL_SIZE_MEMORY = 15 << 30  # room for the largest row in several libraries' pools at once
CPU_HALVINGS = 4
SLOW_HALVINGS = 7  # for the reference and for Vulkan drivers that run on the CPU
QUICK_HALVINGS = 4  # on top of the device's own

# On the CPU the goals are against the faster of these, which are what people run there.
CPU_PEERS = ("numpy", "torch")
CPU_ROW_GOAL, CPU_MEAN_GOAL = 0.7, 1.5


@dataclass(frozen=True)
class Setting:
    device: str
    model: str
    halvings: int  # of each workload's full size
    peer_device: str
    arrays: str = "raster"  # or the peer whose arrays our calls are given

    def goal_seconds(self, workload: Workload, peers: Mapping[str, float]) -> float | None:
        """The longest time that meets the goal. Goals hold only at the sizes they were set for."""
        kind = self.device.partition(":")[0]
        if kind == "cpu" and self.halvings == CPU_HALVINGS:
            times = [peers[name] for name in CPU_PEERS if name in peers]
            return min(times) / CPU_ROW_GOAL if times else None
        if self.halvings:
            return None
        if seconds := {"cuda": workload.cuda_seconds, "vulkan": workload.vulkan_seconds}.get(kind):
            return seconds
        if not peers or self.peer_device == "cpu":
            return None
        return min(peers.values()) / (workload.goal * (workload.vulkan_share if kind == "vulkan" else 1))


def setting_for(name: str, quick: bool = False) -> Setting:
    """Raises what opening the device raises."""
    if name == "auto":
        name = _best_device()
    extra = QUICK_HALVINGS if quick else 0
    if name == "reference":
        return Setting(name, "NumPy", SLOW_HALVINGS + extra, "cpu")
    device = open_device(name)
    if is_gpu(name):
        halvings, peer_device = 0, _cuda_beside(device.name)
    else:
        halvings, peer_device = CPU_HALVINGS if device.name == "cpu" else SLOW_HALVINGS, "cpu"
    while FULL_SIZE_MEMORY >> halvings > device.total_memory():
        halvings += 1
    return Setting(device.name, _model(name), halvings + extra, peer_device)


def _best_device() -> str:
    present = rs.devices()
    cards = [
        name for kind in ("cuda", "vulkan") for name in present if name.startswith(kind) and is_gpu(name)
    ]
    return cards[0] if cards else "cpu"


def is_gpu(name: str) -> bool:
    device = open_device(name)
    return device.target.kind != "cpu" and device.describe().get("type", "").lower() != "cpu"


def _model(name: str) -> str:
    return open_device(name).describe()["model"]


def _cuda_beside(name: str) -> str:
    """The peers have no Vulkan, so they take CUDA, on the same model of card if there is one."""
    if name.startswith("cuda"):
        return name
    cards = [card for card in rs.devices() if card.startswith("cuda")]
    same = [card for card in cards if _model(card) == _model(name)]
    return (same or cards or ["cpu"])[0]
