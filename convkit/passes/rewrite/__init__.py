"""Applies the rules' pattern rewrites."""

from .rewriter import LATE_STAGES, Rewriter, rewrite, suspect

__all__ = ["LATE_STAGES", "Rewriter", "rewrite", "suspect"]
