"""Moved to `warmfront.figures`."""

from warmfront.figures import counted, dollars, duration, percent, quantity

__all__ = ["counted", "dollars", "duration", "percent", "quantity"]
