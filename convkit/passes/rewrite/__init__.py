"""Applies the rules' pattern rewrites."""

from ...builder import Workspace
from ...ir import Graph
from ...language.specs.stages import Stage
from .backward import rewrite_backward
from .rewriter import Rewriter, rewrite_forward, suspect

__all__ = ["Rewriter", "rewrite", "suspect"]


def rewrite(graph: Graph, workspace: Workspace, stage: Stage) -> bool:
    """Applies the rewrites of one stage. Returns whether the graph changed."""
    return (rewrite_backward if stage.walks_backward else rewrite_forward)(graph, workspace, stage)
