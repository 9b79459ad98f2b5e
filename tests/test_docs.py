"""The fenced code in the docs runs as written, in an empty folder."""

import importlib
import re
import shlex

import pytest
from conftest import ROOT

from ci_measures.cli.main import main
from experiments.compare.__main__ import run as compare

PROGRAMS = {"ci-measures": main, "python -m experiments.compare": compare}
BLOCK = re.compile(r'^```(python|sh)(?: title="(\S+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if BLOCK.search(page.read_text())]
LONG_RUNS = "study", "scikit-learn"  # pages that run one program for a thousand steps or more


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_code_runs(page, tmp_path, monkeypatch, request, standard_promotion):
    if page.stem in LONG_RUNS:
        request.getfixturevalue("optimised")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {}
    for language, file, code in BLOCK.findall(page.read_text()):
        if file:
            (tmp_path / file).write_text(code)
            importlib.invalidate_caches()
        elif language == "python":
            for optional in re.findall(r"^import (torch|transformers)$", code, re.MULTILINE):
                pytest.importorskip(optional)
            exec(code, names)
        else:
            for command in code.replace("\\\n", " ").splitlines():
                (program,) = (name for name in PROGRAMS if command.startswith(name))
                assert PROGRAMS[program](shlex.split(command.removeprefix(program))) == 0


def test_links_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
