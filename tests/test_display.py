"""What a notebook shows."""

from xml.etree import ElementTree

import numpy as np
import pytest

import nbtensor as nbt


def cells(value):
    root = ElementTree.fromstring(value._repr_html_())
    return root.find("code").text, [[cell.text for cell in row] for row in root.iter("tr")]


def test_a_matrix_is_a_grid_with_its_type():
    caption, rows = cells(nbt.Tensor([[1.5, np.nan], [-np.inf, 0]], nbt.bfloat16, requires_grad=True))
    assert caption == "Tensor of shape (2, 2), bfloat16, requires_grad=True"
    assert rows == [[None, "0", "1"], ["0", "1.5", "nan"], ["1", "-inf", "0"]]


def test_a_huge_matrix_shows_its_edges():
    _, rows = cells(nbt.broadcast_to(nbt.arange(100), (10**9, 100)))
    assert rows[-1] == ["999999999", "0", "1", "2", "3", "4", "…", "95", "96", "97", "98", "99"]
    assert rows[6] == ["…"] * 12


@pytest.mark.parametrize("shape", [(), (3,), (0, 2), (2, 2, 2)])
def test_other_shapes_stay_text(shape):
    assert nbt.zeros(shape)._repr_html_() is None


@pytest.mark.parametrize("options", [{}, {"axis": None}, {"axis": 0, "block_size": 4}])
def test_a_quantized_matrix_shows_its_values(options):
    q = nbt.quant.quantize(np.random.default_rng(0).normal(size=(30, 40)), "int4", **options)
    assert cells(q) == (repr(q), cells(q.dequantize())[1])


def test_a_module_lists_its_layers_and_escapes_their_names():
    model = nbt.nn.Sequential(nbt.nn.Linear(100, 10))
    model.add_module("<b>", nbt.nn.ReLU())
    caption, rows = cells(model)
    assert caption == "Sequential(), 1,010 parameters"
    assert [(row[0], row[1], row[3]) for row in rows[1:]] == [("0", "Linear", "1,010"), ("<b>", "ReLU", "0")]
