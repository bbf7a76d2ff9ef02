"""Running one task on each worker of a Dask cluster, again where a worker is lost."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

from raster.dask.shards import Array, Task
from raster.errors import DeviceError, RasterTypeError, RasterValueError
from raster.ir.checks import brief

ATTEMPTS = 4
WORKER_WAIT_SECONDS = 60


class Job(NamedTuple):
    task: Task
    inputs: Mapping[str, Hashable]  # for each buffer, a key that is equal where two jobs need the same data


def check_client(client: Any) -> None:
    if not hasattr(client, "scatter"):
        raise RasterTypeError(f"client must be a distributed.Client, not {brief(client)}")
    if client.asynchronous:
        raise RasterTypeError("raster.dask.run blocks, so it cannot use an asynchronous client")
    if client.status in ("closing", "closed"):
        raise RasterValueError("the Dask client is closed")


def workers_of(client: Any) -> list[str]:
    try:
        if not client.nthreads():
            client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
    except TimeoutError as error:
        raise DeviceError(f"the Dask cluster had no worker for {WORKER_WAIT_SECONDS} seconds") from error
    return sorted(client.nthreads())


def run_all(client: Any, jobs: Sequence[Job], data: Callable[[Any], Array]) -> list[dict[str, Array]]:
    """Dask cannot compute scattered data again, so what dies with a worker is sent again from here."""
    results: dict[int, dict[str, Array]] = {}
    for _ in range(ATTEMPTS):
        waiting = {k: job for k, job in enumerate(jobs) if k not in results}
        done, lost = _attempt(client, waiting, data)
        results |= done
        if len(results) == len(jobs):
            return [results[k] for k in range(len(jobs))]
    raise DeviceError(
        f"the Dask cluster lost a shard {ATTEMPTS} times; nothing was written: {lost}"
    ) from lost


def _attempt(
    client: Any, jobs: Mapping[int, Job], data: Callable[[Any], Array]
) -> tuple[dict[int, dict[str, Array]], Exception | None]:
    """The results of the jobs that finish, and why any other did not."""
    futures: dict[int, Any] = {}
    sent: dict[Hashable, Any] = {}
    results: dict[int, Any] = {}
    lost: Exception | None = None
    try:
        try:
            for (k, job), worker in zip(jobs.items(), cycle(workers_of(client))):
                futures[k] = _submit(client, job, worker, sent, data)
        except (OSError, KeyError) as error:  # the worker died while we sent to it
            lost = error
        for k, future in futures.items():
            try:
                results[k] = future.result()
            except Exception as error:  # a task returns its own errors
                lost = error
            if isinstance(results.get(k), Exception):
                raise results[k]
    finally:  # an error's traceback would keep the futures, and so their arrays on the workers
        for future in (*futures.values(), *sent.values()):
            future.release()
    return results, lost


def _submit(client: Any, job: Job, worker: str, sent: dict[Any, Any], data: Callable[[Any], Array]) -> Any:
    """A shared operand goes to one worker, from which the others fetch it."""
    new = [key for key in dict.fromkeys(job.inputs.values()) if key not in sent]
    if new:
        sent.update(zip(new, client.scatter(list(map(data, new)), workers=[worker], hash=False), strict=True))
    arrays = [sent[key] for key in job.inputs.values()]
    task = partial(_run, job.task, list(job.inputs))  # hides the names, which Dask might take for its keys
    return client.submit(task, *arrays, workers=[worker], allow_other_workers=True, pure=False)


def _run(task: Task, names: Sequence[str], *arrays: Array) -> dict[str, Array] | Exception:
    return task(dict(zip(names, arrays, strict=True)))
