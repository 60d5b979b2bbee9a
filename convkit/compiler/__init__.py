"""Takes a source model through the passes to its files."""
