"""The back ends, which write the files."""
