"""One run of the benchmark: each row on each device, and then on the peers."""

import gc
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

import raster as rs
from raster.bench.case import Case, Workload
from raster.bench.contender import Contender, WrongResultError
from raster.bench.ours import Ours, OursOnImages, OursOnPeerArrays, tuned
from raster.bench.peers import PEERS, Peer, TorchCompile
from raster.bench.results import Outcome, Report, Row, rivals
from raster.bench.setting import Setting
from raster.devices.registry import open_device
from raster.runtime.prepared import own_kernels

FULL_COPY_BYTES = 512 << 20


class Runner:
    """`peers` are names from PEERS: empty for all that are installed and suit the device, None for none.

    `doing` hears of each step as it starts, and `warn` of a peer or a measurement that had to be left out.
    """

    def __init__(
        self,
        settings: Sequence[Setting],
        peers: Sequence[str] | None,
        doing: Callable[[str], None],
        warn: Callable[[str], None],
        tune: str = "none",
    ) -> None:
        self.settings, self.doing, self.warn, self.tune = settings, doing, warn, tune
        self.threads = open_device("cpu").target.processors
        places = dict.fromkeys(setting.peer_device for setting in settings)
        self.peers = {
            place: [] if peers is None else list(self._open_peers(peers, place)) for place in places
        }
        self.ours = {setting: self._open_ours(setting) for setting in settings}
        devices = {setting.device: setting for setting in settings}
        self.copy_rates = {device: self._copy_rate(setting) for device, setting in devices.items()}

    def new_report(self) -> Report:
        versions = {peer.package: peer.version for peers in self.peers.values() for peer in peers}
        return Report(
            {
                "date": datetime.now().astimezone().isoformat(timespec="seconds"),
                "executable": "raster",
                "num_cpus": os.cpu_count(),
                "cpu_threads": self.threads,
                "library_version": rs.__version__,
                "library_build_type": "release",
                "json_schema_version": 1,
                **({"tune": self.tune} if self.tune != "none" else {}),
                "python": platform.python_version(),
                **{f"{package}_version": version for package, version in versions.items()},
            }
        )

    def rows(self, workload: Workload) -> Iterator[Row]:
        """A row for each device. Devices with the same sizes share one run of the peers."""
        gc.collect()  # so that no cycle keeps the last row's arrays on a device
        shared: dict[tuple[str, int], dict[str, Outcome]] = {}
        for setting in self.settings:
            case, key = (
                tuned(workload.case(setting.halvings), self.tune),
                (setting.peer_device, setting.halvings),
            )
            ours = self._attempt(self.ours[setting], workload, case)
            own = self._without_cublas(setting, workload) if self.ours[setting].called_cublas else None
            image = self._on_images(setting, workload)
            if key not in shared:
                peers = [
                    p for p in self.peers[key[0]] if not (workload.recurrent and isinstance(p, TorchCompile))
                ]
                shared[key] = {peer.name: self._attempt(peer, workload, case) for peer in peers}
            yield Row(
                name=workload.name,
                work=case.work,
                device=setting.device,
                model=setting.model,
                arrays=setting.arrays,
                least_bytes=0 if workload.measures_call else case.least_bytes,
                operations=case.operations,
                copy_rate=self.copy_rates[setting.device],
                ours=ours,
                peer_device=setting.peer_device,
                peers=shared[key],
                goal_seconds=setting.goal_seconds(workload, rivals(shared[key], workload.measures_call)),
                own=own,
                image=image,
            )

    def _on_images(self, setting: Setting, workload: Workload) -> Outcome | None:
        has_images = setting.arrays == "raster" and "images" in open_device(setting.device).target.features
        if workload.on_images is None or not has_images:
            return None
        case = tuned(workload.on_images(setting.halvings), self.tune)
        return self._attempt(OursOnImages(setting.device), workload, case)

    def _without_cublas(self, setting: Setting, workload: Workload) -> Outcome:
        case = tuned(workload.case(setting.halvings), self.tune)
        with own_kernels():
            return self._attempt(self.ours[setting], workload, case)

    def _attempt(self, contender: Contender, workload: Workload, case: Case) -> Outcome:
        self.doing(f"{workload.name}: {contender.name} on {contender.device}")
        outcome: Outcome
        try:
            outcome = contender.measure(case)
        except Exception as error:  # whatever one library does on one row, the others still count
            outcome = _first_line(error)
        try:
            contender.release()
        except Exception as error:
            self.warn(f"{contender.name} could not free its memory: {_first_line(error)}")
        return outcome

    def _open_ours(self, setting: Setting) -> Contender:
        if setting.arrays == "raster":
            return Ours(setting.device)
        try:
            return OursOnPeerArrays(PEERS[setting.arrays](setting.device, self.threads))
        except Exception as error:
            raise rs.UnsupportedError(
                f"no {setting.arrays} arrays on {setting.device}: {_first_line(error)}"
            ) from error

    def _open_peers(self, names: Sequence[str], device: str) -> Iterator[Peer]:
        for name in names or [
            name for name, peer in PEERS.items() if peer.runs_on(device) and peer.installed()
        ]:
            self.doing(f"opening {name}")
            try:
                # Asked for by name, NumPy runs on the CPU beside any device.
                yield PEERS[name]("cpu" if name == "numpy" else device, self.threads)
            except Exception as error:
                self.warn(f"{name} is left out on {device}: {_first_line(error)}")

    def _copy_rate(self, setting: Setting) -> float | None:
        self.doing(f"copy rate of {setting.device}")
        try:
            return Ours(setting.device).copy_rate(FULL_COPY_BYTES >> setting.halvings)
        except rs.RasterError as error:
            self.warn(f"no copy rate for {setting.device}: {_first_line(error)}")
            return None


def _first_line(error: Exception) -> str:
    kind = "wrong result" if isinstance(error, WrongResultError) else type(error).__name__
    return ": ".join([kind, *str(error).strip().splitlines()[:1]])
