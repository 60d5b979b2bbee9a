"""Emits ops from the op table, with type inference and constant folding. Lowering and every pass build with it."""

from .builder import Builder
from .inference import evaluated_for, holds_for
from .journal import Event, Journal, Record
from .workspace import Workspace

__all__ = ["Builder", "Event", "Journal", "Record", "Workspace", "evaluated_for", "holds_for"]
