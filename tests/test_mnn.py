"""What raster.mnn makes of tables, beyond those recorded in the corpus."""

import random

import numpy as np
import pytest
from damage import refusals
from harness import check

import raster as rs
from raster import mnn
from raster.ir.coverage import covers

TABLE, IDS, OUT = (
    rs.Buffer("table", 80, "float32"),
    rs.Buffer("ids", 6, "int32"),
    rs.Buffer("out", 48, "float32"),
)
COPY = {
    "op": {"type": "UnaryOp"},
    "size": [1, 1, 8],
    "indexes": [2, 0],
    "iterIndexes": [-1, 1],
    "steps": [8, 8],
    "view": [{"offset": 0, "stride": [48, 8, 1]}, {"stride": [80, 8, 1]}],
}
GATHER = {
    "tensorNumber": 3,
    "inputIndexes": [0, 1],
    "outputIndexes": [2],
    "loopNumber": 6,
    "commands": [COPY],
}


def gather(param=GATHER, **command):
    return mnn.loop({**param, "commands": [{**COPY, **command}]} if command else param, [TABLE, IDS], [OUT])


def region(dst, src=None):
    """The table for a copy into a view of rank 3."""
    sides = {"dst": dst, "src": src or dst}
    return {
        "size": list(dst.size),
        **{k: {"offset": v.offset, "stride": list(v.strides)} for k, v in sides.items()},
    }


def test_an_indexed_operand_skips_and_gets_the_largest_extent_that_fits():
    [loop] = gather({"type": "While", "main_type": "LoopParam", "main": GATHER})
    assert loop.parallel
    assert loop.commands[0].src.lookups == (rs.Lookup(rs.View(IDS, (), (), step=1), 8, 10, "skip"),)
    [loop] = gather(steps=[8, -8], view=[COPY["view"][0], {"offset": 30, "stride": [0, 0, 1]}])
    assert loop.commands[0].src.lookups[0].extent == 4


def test_a_scatter_left_parallel_by_default_still_lets_the_last_write_win(device):
    arrays = {"table": np.arange(80, dtype="float32"), "ids": np.int32([1, 1, 1, 9, -1, 1])}
    result = check(gather(iterIndexes=[1, -1]), {**arrays, "out": np.zeros(48, "float32")}, device)
    assert result["out"].tolist() == [0] * 8 + list(range(40, 48)) + [0] * 32


def test_ops_go_by_name_or_number_and_default_to_the_first():
    for main, op in ({"opType": "GELU"}, "gelu_tanh"), ({"opType": 34}, "silu"), ({}, "abs"):
        assert gather(op={"type": "UnaryOp", "main_type": "UnaryOp", "main": main})[0].commands[0].op == op


@pytest.mark.parametrize("axis", range(3))
def test_a_concat_gets_no_clear_at_any_size(axis):
    whole = rs.Buffer("out", 2**45, "uint8").view(2**15, 2**15, 2**15)
    parts = [whole[(slice(None),) * axis + (slice(a, b),)] for a, b in [(9, None), (0, 1), (1, 9)]]
    tables, source = [region(part) for part in parts], rs.Buffer("x", 2**45, "uint8")
    assert [step.dst for step in mnn.regions(tables, [source], whole.buffer)] == parts
    assert mnn.regions(tables[1:], [source], whole.buffer)[0] == rs.Region(whole.buffer.view(), 0)


def test_cover_is_never_claimed_wrongly():
    generator, proved = random.Random(0), 0
    for _ in range(2000):
        shape = generator.choice([(48,), (6, 8), (2, 3, 8), (4, 3, 2, 2)])
        axis, cut = generator.randrange(len(shape)), generator.randint(0, 3)
        parts = [slice(cut), slice(cut, None), slice(cut + 1, None), slice(0, None, 2), slice(None, None, -2)]
        keys = [(slice(None),) * axis + (part,) for part in generator.sample(parts, generator.randint(1, 3))]
        reached = np.zeros(shape, bool)
        for key in keys:
            reached[key] = True
        views = [OUT.view(shape)[key].T for key in keys]
        claimed = covers([(x.offset, x.size, x.strides) for x in views], 48)
        assert reached.all() or not claimed
        proved += claimed
    assert proved > 300


def test_a_summing_region_replaces_what_an_earlier_one_wrote(device):
    out = rs.Buffer("out", 4, "float32")
    tables = [region(out.view(1, 1, 4)), region(rs.View(out, (1, 2, 3), (0, 1, 0)), TABLE.view(1, 2, 3))]
    arrays = {"table": np.arange(1, 81, dtype="float32"), "out": np.full(4, 9, "float32")}
    assert check(mnn.regions(tables, [TABLE], out), arrays, device)["out"].tolist() == [6, 15, 3, 4]


WHOLE = region(OUT.view(1, 6, 8))
DAMAGE = {
    r"regions\[1\]: origin is 3": lambda: mnn.regions([WHOLE, {**WHOLE, "origin": 3}], [TABLE], OUT),
    r"regions\[0\]: .* outside buffer 'out' of 48": lambda: mnn.regions(
        [{**WHOLE, "size": [1, 7, 8]}], [TABLE], OUT
    ),
    r"size must have 3 entries": lambda: mnn.regions([{**WHOLE, "size": [6, 8]}], [TABLE], OUT),
    "'ids' is int32 and 'out' is float32": lambda: mnn.regions([region(OUT.view(1, 1, 6))], [IDS], OUT),
    "did you mean 'loopNumber'": lambda: gather({**GATHER, "loopnumber": 6}),
    "inputIndexes has 1 slots, but 2 buffers": lambda: gather({**GATHER, "inputIndexes": [0]}),
    "slot 0 holds both 'table' and 'out'": lambda: gather({**GATHER, "outputIndexes": [0]}),
    r"commands\[0\]: indexes\[1\] is 7": lambda: gather(indexes=[2, 7]),
    "takes 3 operands, but indexes has 2": lambda: gather(op={"type": "BinaryOp"}),
    "steps has 1 entries for 2 operands": lambda: gather(steps=[8]),
    "unknown type 'Convolution'": lambda: gather(op={"type": "Convolution"}),
    "did you mean 'TANH'": lambda: gather(op={"type": "UnaryOp", "main": {"opType": "tanh"}}),
    "indices must be integers": lambda: gather(iterIndexes=[-1, 0]),
    "outside buffer 'table'": lambda: gather(view=[COPY["view"][0], {"offset": 73, "stride": [0, 0, 1]}]),
    "outside buffer 'ids' of 6": lambda: gather({**GATHER, "loopNumber": 7}, steps=[0, 8]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_table_is_refused_with_its_place(message):
    with pytest.raises(ValueError, match=message) as caught:
        DAMAGE[message]()
    assert isinstance(caught.value, rs.RasterError)


def test_a_fuse_that_cannot_fold_is_refused_and_not_dropped():
    with pytest.raises(rs.UnsupportedError, match="fuse 6 folds with pow"):
        gather(fuse=6)


def test_no_wrong_value_escapes_as_another_error():
    product = {
        "op": {"type": "MatMul", "main": {"transposeA": True}},
        "size": [2, 2, 2],
        "indexes": [2, 0, 0, 0],
        "view": [{"stride": strides} for strides in ([2, 0, 1], [1, 2, 0], [0, 2, 1], [0, 0, 1])],
        "fuse": 0,
    }
    param = {**GATHER, "initCommand": [{"indexes": [2]}, COPY], "commands": [COPY, product]}
    assert len(gather(param)) == 3
    assert refusals(param, gather) > 500
    assert refusals([WHOLE], lambda tables: mnn.regions(tables, [TABLE], OUT)) > 100
