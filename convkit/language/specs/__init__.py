"""The op table, the targets and the runtime's releases, as typed objects."""
