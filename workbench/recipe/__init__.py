"""The source of train.py, which `workbench.script` joins into one file. docs/architecture.md has the rules.

Nothing here may import the rest of the package.
"""
