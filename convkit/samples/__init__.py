"""Reads the samples that `--data` names."""
