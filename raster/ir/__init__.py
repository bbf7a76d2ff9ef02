"""Programs as data: views, commands, the op table, validation and JSON."""
