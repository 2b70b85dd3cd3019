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

MODULES = [
    module.name
    for module in pkgutil.walk_packages(nbt.__path__, "nbtensor.")
    if module.name.count("._runtime.") == 0 or module.name.endswith(("pool", "count"))
]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_docstring_examples(client):
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs={"nbt": nbt, "np": np}) for name in MODULES
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) >= len(nbt.__all__) // 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_examples(page, client):
    text = page.read_text().replace("```", "\n")
    test = doctest.DocTestParser().get_doctest(text, {"nbt": nbt, "np": np}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0


@pytest.mark.parametrize(
    "module",
    [
        nbt,
        nbt.autograd,
        nbt.distributed,
        nbt.fft,
        nbt.linalg,
        nbt.nn,
        nbt.nn.functional,
        nbt.nn.init,
        nbt.nn.utils,
        nbt.quant,
        nbt.ragged,
        nbt.random,
        nbt.sparse,
        nbt.special,
    ],
    ids=lambda module: module.__name__,
)
def test_every_public_function_has_an_example(module):
    functions = [value for name in module.__all__ if inspect.isfunction(value := getattr(module, name))]
    assert [function.__name__ for function in functions if ">>>" not in (function.__doc__ or "")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([\w./]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
