"""Examples in docstrings and in the manual run, and give what they show."""

import doctest
import importlib
import inspect
import pkgutil
import re

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import ROOT
from tools import public_names


def may_have_examples(name):
    """Parts of `_runtime` import optional packages, so there the source is searched before any import."""
    if "._runtime." not in name:
        return True
    path = ROOT / name.replace(".", "/")
    return ">>>" in (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")


MODULES = [x.name for x in pkgutil.walk_packages(nbt.__path__, "nbtensor.") if may_have_examples(x.name)]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_docstring_examples_give_what_they_show(client):
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs={"nbt": nbt, "np": np}) for name in MODULES
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) >= len(nbt.__all__) // 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_give_what_they_show(page, client):
    text = page.read_text().replace("```", "\n")
    test = doctest.DocTestParser().get_doctest(text, {"nbt": nbt, "np": np}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0


@pytest.mark.parametrize("name", [name for name in public_names.modules() if ".compat" not in name])
def test_every_public_function_outside_compat_has_an_example(name):
    module = importlib.import_module(name)
    functions = [value for key in module.__all__ if inspect.isfunction(value := getattr(module, key))]
    assert [function.__name__ for function in functions if ">>>" not in (function.__doc__ or "")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_name_files_that_exist(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
