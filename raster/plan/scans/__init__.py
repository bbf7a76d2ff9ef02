"""Loops whose bodies are elementwise: one launch that keeps their state in registers."""
