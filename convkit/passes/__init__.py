"""Graph transformations that any target uses. None knows an op."""
