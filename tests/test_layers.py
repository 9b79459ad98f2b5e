"""The package is laid out as docs/development.md says."""

import ast
import re

from conftest import ROOT

PACKAGE, PAGE = ROOT / "ci_measures", (ROOT / "docs/development.md").read_text()
LAYERS = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", PAGE, re.MULTILINE)
EXCEPTIONS = {("training/__init__.py", "runs"), ("penalties/storage.py", "records")}


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield from set(re.findall(r"^ci_measures\.(\w+)", prefix + alias.name)) & set(LAYERS)


def test_each_part_imports_only_from_those_above_it():
    parts = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    parts = {path: part for path, part in parts.items() if not part.startswith("_")}
    assert set(parts.values()) == set(LAYERS)
    upward = {
        (path.relative_to(PACKAGE).as_posix(), layer)
        for path, part in parts.items()
        for layer in imported_layers(path)
        if LAYERS.index(layer) > LAYERS.index(part)
    }
    assert upward == EXCEPTIONS


def test_the_files_that_the_page_names_exist():
    names = re.findall(r"`(\w+/[\w/]+\.py)`", PAGE)
    assert names and not [name for name in names if not ((PACKAGE / name).exists() or (ROOT / name).exists())]
