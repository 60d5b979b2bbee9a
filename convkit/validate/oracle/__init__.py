"""Runs the source model, whose results are the right ones."""
