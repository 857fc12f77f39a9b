"""Spec + facts -> settled choices, problems and the script. Importing this loads no torch."""

from .conflicts import conflicts
from .planner import export, plan
from .result import Plan, Problem

__all__ = ["Plan", "Problem", "conflicts", "export", "plan"]
