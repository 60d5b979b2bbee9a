"""Writes, reads and runs command sequences."""
