"""The operator library, written in the notation. `raster` exports every operator."""
