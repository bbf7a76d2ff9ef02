"""Programs as JSON: exact, readable in every later release, and clear about damage."""

import json
import struct
from pathlib import Path

import pytest
import random_programs
from damage import refusals

import raster as rs

STORED = (Path(__file__).parent / "data" / "program_v1.json").read_text()
Y = rs.Buffer("y", 4, "float64")


def stored_program():
    table, ids, n = (
        rs.Buffer("table", 80, "bfloat16"),
        rs.Buffer("ids", 6, "int32"),
        rs.Buffer("n", 1, "uint8"),
    )
    row, out = rs.Buffer("row", 8, "float32", scratch=True), rs.Buffer("out \u2192", 48, "float32")
    lookup = rs.Lookup(rs.View(ids, (), (), step=1), stride=8, extent=10)
    unique = rs.Lookup(lookup.indices, stride=8, extent=6, bounds="skip", unique=True)
    body = [
        rs.Unary("tanh", row.view(), rs.View(table, (8,), (-1,), offset=7, lookups=[lookup])),
        rs.Binary("multiply", rs.View(out, (8,), (1,), lookups=[unique]), row.view(), 2, accumulate="add"),
    ]
    return rs.Program(
        [
            rs.Region(out.view(), -0.0),
            rs.Loop(6, body, parallel=True, limit=n.view(())),
            rs.Select(out.view(2, 2), rs.Iota((2, 2), (1, -1), offset=1), float("-inf"), float("nan")),
            rs.MatMul(out.view(2, 2), table.view(2, 8), table.view(8, 2), bias=True, accumulate="maximum"),
        ]
    )


def test_the_stored_version_1_file_still_reads():
    assert rs.Program.from_json(STORED) == stored_program()


def test_random_programs_round_trip():
    for seed in range(39):
        program = random_programs.case(seed).program
        assert rs.Program.from_json(program.to_json()) == program
    assert rs.Program.from_json(rs.Program([]).to_json()) == rs.Program([])


def test_scalars_keep_their_type_and_bits_in_standard_json():
    odd_nans = struct.unpack(">2d", bytes.fromhex("fff8000000000000 7ff8000000abcdef"))
    scalars = [True, 1, 1.0, -0.0, 0.1, 5e-324, 2**64 - 1, 10**30, float("inf"), float("nan"), *odd_nans]
    program = rs.Program([rs.Region(Y.view(), scalar) for scalar in scalars])
    json.loads(program.to_json(), parse_constant=pytest.fail)
    assert rs.Program.from_json(program.to_json()) == program
    assert rs.Program.from_json(program.to_json().replace('"float": 1.0', '"float": 1')) == program


def test_any_name_survives():
    program = rs.Program([rs.Region(rs.Buffer('"\\\n\0 \ud800 é', 1, "int8").view(), 0)])
    assert rs.Program.from_json(program.to_json().encode()) == program


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + STORED.replace("\n", "\r\n"),
        STORED.encode("utf-8-sig"),
        STORED.encode("utf-16"),
        json.dumps(json.loads(STORED), sort_keys=True, indent="\t", ensure_ascii=False),
    ],
    ids=["BOM and CRLF", "bytes with a BOM", "UTF-16", "sorted keys"],
)
def test_files_as_people_save_them(text):
    assert rs.Program.from_json(text) == stored_program()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            '"offset": 7',
            '"ofset": 7',
            r"steps\[1\].commands\[0\].src: unknown key 'ofset'; did you mean 'offset'",
        ),
        ('"type": "Select"', '"typ": "Select"', r"steps\[2\]: unknown key 'typ'; did you mean 'type'"),
        ('"steps"', '"Steps"', "unknown key 'Steps'; did you mean 'steps'"),
        (', "extent": 10', "", r"src.lookups\[0\]: the key 'extent' is missing"),
        ('"version": 1,', '"version": 1, "version": 1,', "line 3, column 17: duplicate key 'version'"),
        ('"version": 1,', '"version": 1, // first', "line 3, column 17: .* comments"),
        ('"version": 1,', '"version": 2, "new": 0,', "newer format version 2"),
        ('"version": 1,', '"version": "1",', "version: expected a positive integer"),
        ('"version": 1,', "", "'version' is missing"),
        ('"raster-program"', '"onnx"', "not a raster program"),
        ('"version": 1,', '"version":\xa01,', r"line 3, column 13: .*xa0"),
        ("[-1]", "[-1,]", r"line \d+, .* trailing comma"),
        ('"count": 80', '"count": "80"', r"buffers\[\d\]: .*'table' must be an integer, not '80'"),
        ('"count": 80', '"count": 79', r"steps\[1\]: .* outside buffer 'table' of 79"),
        ('"count": 80', '"count": ' + "9" * 5000, "5,000 digits"),
        ('"bfloat16"', '"bflaot16"', "did you mean 'bfloat16'"),
        ('"name": "n"', '"name": "ids"', "a second buffer is named 'ids'"),
        ('"buffer": "n"', '"buffer": "m"', r"steps\[1\].limit: no buffer is named 'm'"),
        ('"Unary"', '"Loop"', "unknown key 'op'"),
        ('"tanh"', '"tan_h"', r"commands\[0\]: .*unknown op 'tan_h'"),
        ('{"int": 2}', "2", r'commands\[1\].b: .* as in {"int": 2}'),
        ('{"int": 2}', '{"int": 2.5}', "2.5 is not a valid int"),
        ('{"int": 2}', "[" * 100_000, r"line \d+, .* nested more than"),
    ],
    ids=lambda value: value[:30],
)
def test_damage_is_named_with_its_place(old, new, message):
    assert old in STORED
    with pytest.raises(ValueError, match=message) as caught:
        rs.Program.from_json(STORED.replace(old, new, 1))
    assert isinstance(caught.value, rs.RasterError) and "\n" not in str(caught.value)


def test_text_that_is_no_program():
    cases = {"": "empty", STORED[:-40]: "ends too early", "[]": "not a raster program", b'"\xff"': "byte 1"}
    for text, message in cases.items():
        with pytest.raises(ValueError, match=message):
            rs.Program.from_json(text)
    with pytest.raises(TypeError, match="str or bytes"):
        rs.Program.from_json(json.loads(STORED))


def test_limits():
    with pytest.raises(ValueError, match="64 MiB"):
        rs.Program.from_json(STORED + " " * (64 << 20))
    data = json.loads(STORED)
    with pytest.raises(ValueError, match="120,000 commands"):
        rs.Program.from_json(json.dumps({**data, "steps": [{"commands": [0] * 60_000}] * 2}))
    view = data["steps"][1]["limit"]
    for _ in range(50):
        view.update(lookups=[{"indices": dict(view), "stride": 0, "extent": 1}])
    with pytest.raises(ValueError, match=r"steps\[1\].limit.* limit of 4"):
        rs.Program.from_json(json.dumps(data))


def test_no_wrong_value_escapes_as_another_error():
    assert refusals(json.loads(STORED), lambda data: rs.Program.from_json(json.dumps(data))) > 1000
