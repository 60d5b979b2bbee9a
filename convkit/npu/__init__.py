"""Targets that take only some ops: fitting, placement, partitions, the memory plan and the command sequence."""
