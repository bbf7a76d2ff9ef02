import sys

from raster.cli import main

sys.exit(main())
