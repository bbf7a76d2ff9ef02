"""The benchmark behind `raster bench`: workloads, peers, timing and reports. Not public API."""
