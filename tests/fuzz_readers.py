"""Coverage-guided fuzzing of the readers of program JSON and of MNN's tables. Needs Atheris.

`python tests/fuzz_readers.py json -max_total_time=60`, or `mnn`; the other flags are libFuzzer's.
A reader may return or raise a RasterError. Anything else is a finding, and so is taking five seconds.
"""

import json
import random
import sys
import tempfile
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["raster"]):
    import raster as rs
    import raster.ir.serialize
    from raster import mnn
    from raster.ir.dtypes import SPELLINGS
    from raster.ir.ops import FOLDS, OPS
    from raster.plan.facts import Target
    from raster.plan.planner import make_plan

import random_programs
from damage import JUNK
from test_json import STORED
from test_mnn import COPY, GATHER, IDS, OUT, TABLE, WHOLE

NUMBERS = (0, 1, -1, 2, 3, 7, 8, 18, 64, 65, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63))
WORDS = list(FOLDS), list(OPS), list(SPELLINGS), ["raise", "skip"]
TARGETS = Target("cuda", processors=132, capability=90), Target("cpu", processors=4), Target("vulkan")


def read_json(data):
    program = rs.Program.from_json(data)
    assert rs.Program.from_json(program.to_json()) == program
    return program


def read_mnn(data):
    try:
        tables = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if isinstance(tables, list):
        return rs.Program(mnn.regions(tables, [TABLE], OUT))
    table, out = (TABLE, OUT) if len(data) % 4 else (replace(x, dtype="int32") for x in (TABLE, OUT))
    return rs.Program(mnn.loop(tables, [table, IDS], [out]))


def json_seeds():
    """With what random programs seldom hold: a registered op, a convolution and a NaN with a payload."""
    x, y = (rs.Buffer(name, 36, "float32").view(1, 4, 3, 3) for name in "xy")
    rs.register_op("fuzzed", lambda a, b: rs.tanh(a) * b)
    convolution = rs.Conv2d(y, x, x.reshape(4, 1, 3, 3), padding=(1, 1), groups=4)
    rare = rs.Binary("fuzzed", y, x, x), convolution, rs.Region(y, -float("nan"))
    yield from (STORED, *(rs.Program([command]).to_json() for command in rare))
    yield from (random_programs.case(k).program.to_json() for k in range(60))


def mnn_seeds():
    views = [{"stride": strides} for strides in ([2, 0, 1], [1, 2, 0], [0, 2, 1])]
    for kind, main, operands in [
        ("MatMul", {"transposeA": True}, 3),
        ("MatMul", {"transposeB": False}, 4),
        ("BinaryOp", {"opType": 2}, 3),
        ("UnaryOp", {"opType": "TANH"}, 2),
    ]:
        command = {"op": {"type": kind, "main": main}, "size": [2, 2, 2], "fuse": 0}
        command |= {"indexes": [2, 0, 0, 0][:operands], "view": (views * 2)[:operands]}
        yield {**GATHER, "initCommand": [{"indexes": [2]}, COPY], "commands": [COPY, command]}
    yield from (GATHER, {"main_type": "LoopParam", "main": {**GATHER, "parallel": False}}, [WHOLE, WHOLE])


READERS = {"json": (read_json, json_seeds), "mnn": (read_mnn, lambda: map(json.dumps, mnn_seeds()))}


def places(data):
    """Every (container, key) in nested dicts and lists."""
    for key in list(data) if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield data, key
        yield from places(data[key])


def graft(container, key, value):
    if isinstance(container, list):
        container.insert(key, value)
    else:
        container[key] = value


def mutate(data, most, seed):
    """Mostly a change of one value: changed bytes seldom get past the parser."""
    choose = random.Random(seed)
    try:
        tree = json.loads(data)
    except (ValueError, RecursionError):
        tree = None
    spots = list(places(tree))
    if not spots or choose.random() < 0.15:
        return atheris.Mutate(data, most)
    (container, key), (other, other_key) = choose.choice(spots), choose.choice(spots)
    alike = [owner[k] for owner, k in spots if k == key and isinstance(k, str)]
    if choose.random() < 0.1:
        del container[key]
    elif choose.random() < 0.1 and type(container) is type(other):
        graft(container, other_key, deepcopy(other[other_key]))
    elif choose.random() < 0.3 and len(alike) > 1:  # what fits the same key elsewhere often fits here
        container[key] = deepcopy(choose.choice(alike))
    elif words := next((x for x in WORDS if isinstance(container[key], str) and container[key] in x), None):
        container[key] = choose.choice(words)
    elif type(container[key]) is int and choose.random() < 0.8:
        container[key] = choose.choice((*NUMBERS, container[key] + 1, container[key] - 1))
    else:
        container[key] = deepcopy(choose.choice((other[other_key], choose.choice(JUNK))))
    return json.dumps(tree).encode()[:most]


def main():
    read, seeds = READERS[sys.argv[1]]

    def attempt(data):
        try:
            if program := read(data):
                make_plan(program, TARGETS[len(data) % len(TARGETS)])  # whatever is read must plan quickly
        except rs.RasterError:
            pass

    corpus = tempfile.mkdtemp(prefix="raster-fuzz-")
    for number, text in enumerate(seeds()):
        Path(corpus, str(number)).write_text(text, encoding="utf-8")
    flags = ["-timeout=5", "-max_len=20000", "-verbosity=0", "-print_final_stats=1", *sys.argv[2:]]
    atheris.Setup([sys.argv[0], corpus, *flags], attempt, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
