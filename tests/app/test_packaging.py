"""The package's declared dependencies, version and public names."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain

import yaml

import workbench as wb
from tests.support.paths import REPOSITORY_ROOT

PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


def parse_package_names(requirements):
    return {re.match(r"[\w-]+", line)[0].lower().replace("_", "-") for line in requirements}


def test_every_import_is_a_declared_dependency():
    modules = set()
    for path in (REPOSITORY_ROOT / "workbench").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    distributions = packages_distributions()
    user_extras = [lines for name, lines in EXTRAS.items() if name != "dev"]
    declared = parse_package_names(chain(PROJECT["dependencies"], *user_extras))
    third_party = modules - sys.stdlib_module_names - {"workbench"}
    assert {
        module
        for module in third_party
        if not parse_package_names(distributions[module]) & declared
    } == set()


def test_every_dependency_is_pinned():
    pins = (REPOSITORY_ROOT / "constraints.txt").read_text().splitlines()[1:]
    declared = parse_package_names(chain(PROJECT["dependencies"], *EXTRAS.values()))
    assert parse_package_names(pins) == declared - {PROJECT["name"]}


def test_the_citation_has_the_package_version():
    assert (
        yaml.safe_load((REPOSITORY_ROOT / "CITATION.cff").read_bytes())["version"]
        == PROJECT["version"]
    )


def test_python_version_is_declared_consistently():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert PROJECT["requires-python"].startswith(f">={version},")
    environment = yaml.safe_load((REPOSITORY_ROOT / "environment.yml").read_bytes())
    assert f"python={version}" in environment["dependencies"]


def test_type_checkers_see_the_names_that_are_imported_on_first_use():
    tree = ast.parse((REPOSITORY_ROOT / "workbench" / "__init__.py").read_bytes())
    type_checking_block = next(node for node in tree.body if isinstance(node, ast.If))
    static_modules = {
        alias.name: node.module.removeprefix("workbench.")
        for node in type_checking_block.body
        for alias in node.names
    }
    assert static_modules == wb._MODULE_BY_NAME
    assert sorted(wb.__all__) == sorted(static_modules)
