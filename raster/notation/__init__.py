"""NumPy-looking Python, traced into Programs."""
