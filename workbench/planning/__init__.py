"""Spec + facts -> settled choices, memory, problems and the script. Importing this loads no torch."""
