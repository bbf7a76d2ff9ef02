"""`raster bench --sweep`: seeded random work, to find the shapes that are slow."""
