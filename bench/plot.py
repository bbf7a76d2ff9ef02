"""Redraw the plot from results that `raster bench --json` stored."""

import argparse
from pathlib import Path

from raster import files
from raster.bench import plot, results

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", nargs="+", type=Path, help="a later file's rows replace an earlier one's")
parser.add_argument("--out", type=Path, required=True, help="a .png, .svg or .pdf file")
arguments = parser.parse_args()

picture = plot.draw(results.load(arguments.results), plot.format_of(arguments.out))
with files.replacing(arguments.out) as file:
    file.write(picture)
