"""`edgepack.optimize` finds the fastest model for a board that keeps its accuracy."""

from edgepack.optimizing.api import Optimization, optimize, optimize_with_frontier

__all__ = ["Optimization", "optimize", "optimize_with_frontier"]
