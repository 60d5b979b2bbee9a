"""Compares candidate quantizations by their SQNR on held-out samples."""
