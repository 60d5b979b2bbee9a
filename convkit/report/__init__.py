"""Accounts of the rules and of a conversion: the support table, the explanation, and the report."""

from ..builder import Journal
from .facts import Report, report_of
from .files import write_report

__all__ = ["Journal", "Report", "report_of", "write_report"]
