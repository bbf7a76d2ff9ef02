"""Pure functions from a Program and a description of a device to launches."""
