"""Measure each float op's worst error on some devices, and print the table of docs/numbers.md.

Results join those already in the JSON file, so each machine can add its own devices.
"""

import argparse
import itertools
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from raster.devices.registry import HOSTS, open_device
from raster.ir.dtypes import FLOATS, DType, widen
from raster.ir.ops import OPS
from raster.reference_math import Array, apply, convert

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from op_accuracy import ACCURACY, BIT_EXACT, acceptable, measured_table, unit
from op_exact import LONG, exact
from op_programs import flushed, op_program, ops_on, results
from op_ranges import binary_inputs, unary_inputs

PART = 64_000  # inputs at a time, which bounds memory


def rounded(values: Array, dtype: DType) -> Array:
    return convert(values.astype(np.float64), dtype)


def units_off(op: str, got: Array, truth: Array) -> Array:
    """In the last place of the result's own dtype, less the smallest normal number, which may be flushed."""
    infinity = LONG(2) ** ml_dtypes.finfo(got.dtype).maxexp
    x, y = (np.clip(x, -infinity, infinity) for x in (got.astype(np.float64).astype(LONG), truth))
    gap = np.maximum(np.abs(x - y) - np.finfo(widen(got.dtype)).smallest_normal, 0)
    size = np.abs(np.nan_to_num(y.astype(np.float64)))
    allowed = np.maximum(unit(size, got.dtype), unit(np.maximum(size, ACCURACY[op].floor), widen(got.dtype)))
    return np.where(np.isnan(x) & np.isnan(y), 0, np.nan_to_num((gap / allowed).astype(np.float64), nan=1e99))


def judged(op: str, sources: list[Array], got: list[Array]) -> Iterator[tuple[Array, Array]]:
    """For each device's results: their errors, and whether they are within the tolerance."""
    dtype = got[0].dtype
    if not ACCURACY[op].units:
        expected = apply(op, sources, dtype)
        return ((np.zeros(len(x)), acceptable(op, x, expected)) for x in got)
    truth = exact(op, *sources)
    expected = rounded(truth, dtype)
    return ((units_off(op, x, truth), acceptable(op, x, expected)) for x in got)


def judged_with_flushing(op: str, sources: list[Array], got: list[Array]) -> list[tuple[Array, Array]]:
    """Arithmetic may take either source's subnormals as zeros."""
    verdicts = list(judged(op, sources, got))
    doubtful = np.flatnonzero(np.any([~right | (errors > 0.5) for errors, right in verdicts], axis=0))
    where = doubtful[np.any([flushed(x[doubtful]) != x[doubtful] for x in sources], axis=0)]
    if op in BIT_EXACT or not len(where):
        return verdicts
    for choice in list(itertools.product(*((x[where], flushed(x[where])) for x in sources)))[1:]:
        others = judged(op, list(choice), [x[where] for x in got])
        for (errors, right), (other_errors, other_right) in zip(verdicts, others, strict=True):
            errors[where] = np.minimum(errors[where], other_errors)
            right[where] |= other_right
    return verdicts


def note(record: dict[str, Any], sources: list[Array], errors: Array, right: Array) -> None:
    def at(k: Any) -> str:
        return ", ".join(repr(float(x[k])) for x in sources)

    record["inputs"] = record.get("inputs", 0) + len(right)
    if errors.max() > record.get("units", 0):
        record |= {"units": float(np.ceil(errors.max() * 1000) / 1000), "at": at(errors.argmax())}
    if not right.all():
        record |= {
            "failures": record.get("failures", 0) + int((~right).sum()),
            "fails at": at(right.argmin()),
        }


def measure(devices: list[str], dtype: DType, count: int, seed: int) -> dict[str, dict[str, Any]]:
    """For each device and op: its worst error and where, and any inputs at which it is past its tolerance."""
    records: dict[str, dict[str, Any]] = {device: defaultdict(dict) for device in devices}
    for arity, make in (1, unary_inputs), (2, binary_inputs):
        ops = {op: result for op, result in ops_on(dtype).items() if OPS[op].arity == arity}
        program, inputs = op_program(ops, dtype), make(dtype, count, np.random.default_rng(seed))
        for start in range(0, len(inputs[0]), PART):
            sources = [x[start : start + PART] for x in inputs]
            got = [results(program, dict(zip("ab", sources, strict=False)), device) for device in devices]
            for op in ops:
                verdicts = judged_with_flushing(op, sources, [x[op] for x in got])
                for device, verdict in zip(devices, verdicts, strict=True):
                    note(records[device][op], sources, *verdict)
    return records


def label(name: str) -> str:
    """A GPU and a driver on the CPU answer to the same name, and neither may replace the other's results."""
    return name if name in HOSTS else f"{name}: {open_device(name).describe()['model'].partition(' (')[0]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="", help="names with commas between; none only prints the table")
    parser.add_argument("--samples", type=int, default=1 << 18, help="for each op and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, default=Path(__file__).with_suffix(".json"))
    options = parser.parse_args()
    if np.finfo(LONG).nmant <= 52:
        parser.error("long double is no wider than float64 here")
    saved = json.loads(options.json.read_text(encoding="utf-8")) if options.json.exists() else {}
    devices, failed = [name for name in options.device.split(",") if name], False
    for name in devices:
        about = open_device(name).describe()
        saved[label(name)] = {"model": about["model"], "driver": about.get("driver"), "seed": options.seed}
    for dtype in FLOATS if devices else ():
        with np.errstate(all="ignore"):
            records = measure(devices, dtype, options.samples, options.seed)
        for name, ops in records.items():
            saved[label(name)][dtype.name] = {
                op: record for op, record in ops.items() if ACCURACY[op].units or "failures" in record
            }
            for op in (op for op in ops if "failures" in ops[op]):
                print(f"{name} {dtype} {op}: {ops[op]}", file=sys.stderr)
                failed = True
    options.json.write_text(json.dumps(saved, indent=1) + "\n", encoding="utf-8")
    print(measured_table(saved))
    return failed


if __name__ == "__main__":
    sys.exit(main())
