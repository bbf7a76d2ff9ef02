"""Prints the table of ops in docs/onnx.md. Run it as a script after changing an op."""

from collections import defaultdict

import onnx
from onnx_cases import node_cases, passes

from raster.onnx.graph import is_function
from raster.onnx.registry import OPS


def table():
    schemas = {x.name: x for x in onnx.defs.get_all_schemas() if not x.domain}
    rows = defaultdict(list)
    for name in sorted(schemas):
        rows[_status(name, schemas[name])].append(f"`{name}`")
    first, last = ("Yes", "Yes, by ONNX's function body"), "No"
    order = [*first, *sorted(rows.keys() - {*first, last}), last]
    return "\n".join(["| Supported | Ops |", "|---|---|", *(f"| {x} | {' '.join(rows[x])} |" for x in order)])


def _status(name, schema):
    if name in OPS:
        return f"Yes: {OPS[name].limits}" if OPS[name].limits else "Yes"
    return "Yes, by ONNX's function body" if is_function(schema) and _some_case_passes(name) else "No"


def _some_case_passes(name):
    """A body may need an op that is missing."""
    cases = (case for case in node_cases() if [x.op_type for x in case.model.graph.node] == [name])
    return any(passes(case, "reference") for case in cases)


if __name__ == "__main__":
    print(table())
