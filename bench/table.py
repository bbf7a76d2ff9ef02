"""Print Markdown tables of results that `raster bench --json` stored."""

import argparse
from pathlib import Path

from raster.bench import results, table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", nargs="+", type=Path, help="a later file's rows replace an earlier one's")
report = results.load(parser.parse_args().results)

print("\n\n".join(table.markdown(rows) for rows in report.by_series().values()))
