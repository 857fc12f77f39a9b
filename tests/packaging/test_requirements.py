"""The dependencies in pyproject.toml and the pins in constraints.txt."""

import ast
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

REPOSITORY = Path(__file__).parents[2]
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
DEPENDENCIES = [Requirement(line) for line in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["fp8"]]
PINS = {
    canonicalize_name(name): version
    for name, _, version in (line.partition("==") for line in (REPOSITORY / "constraints.txt").read_text().splitlines())
    if version and not name.startswith("#")
}
DEBIAN_12_PYTHON = "3.11.2"


def imported_modules():
    for path in (REPOSITORY / "workbench").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    declared = {canonicalize_name(dependency.name) for dependency in DEPENDENCIES}
    providers = metadata.packages_distributions()
    modules = set(imported_modules()) - sys.stdlib_module_names - {"workbench"}
    assert "torch" in modules
    assert not [name for name in modules if not declared & set(map(canonicalize_name, providers.get(name, [name])))]


def test_every_dependency_is_pinned_within_its_range():
    for dependency in DEPENDENCIES:
        assert PINS[canonicalize_name(dependency.name)] in dependency.specifier, dependency


def test_the_pinned_versions_install_on_debian_12():
    """A package's Python requirement is known only where it is installed, so this checks those pins that are."""
    pinned = [
        package
        for package in metadata.distributions()
        if PINS.get(canonicalize_name(package.name)) == package.version.partition("+")[0]
    ]
    assert pinned
    for package in pinned:
        assert DEBIAN_12_PYTHON in SpecifierSet(package.metadata.get("Requires-Python", "")), package.name
