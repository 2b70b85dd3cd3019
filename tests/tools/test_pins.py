"""The checker of the public API, on made-up changes."""

import argparse
import runpy

import pytest

import nbtensor as nbt
from tools import command_lines, pins, signatures


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(x)", "(x, y=1, *args, z=None, **options)"),
        ("(x, y)", "(x, y=1)"),
        ("(x, /)", "(renamed, /)"),
        ("(x, /)", "(x)"),
        ("(x, *, a=1, b=2)", "(x, b=2, *, a=1)"),
        ("(*args, **options)", "(*shape, new=None, **others)"),
        (
            "(dtype=<class 'numpy.int32'>, betas=(0.9, 1))",
            "(dtype=<class 'numpy.int32'>, betas=(0.9, 1), y=0)",
        ),
    ],
)
def test_a_signature_may_grow(old, new):
    assert list(signatures.breaks(old, new)) == []


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("(x, y=1)", "(x)", "y is gone"),
        ("(x, /)", "()", "x is gone"),
        ("(x, y, /)", "(y, /)", "y is gone"),
        ("(x, axis=0)", "(x, dim=0)", "axis is gone"),
        ("(x, *, out=None)", "(*args, **options)", "out is gone"),
        ("(x, y, /)", "(y, x, /)", "x is no longer argument 1"),
        ("(x, y=1)", "(x, new=0, y=1)", "y is no longer argument 2"),
        ("(x, y=1)", "(x, *, y=1)", "y is no longer argument 2"),
        ("(x)", "(x, /)", "x is no longer taken by keyword"),
        ("(x=1)", "(x)", "x no longer defaults to 1"),
        ("(x=1)", "(x=1.0)", "x no longer defaults to 1"),
        ("(x=<class 'int'>)", "(x=<class 'float'>)", "x no longer defaults to \"<class 'int'>\""),
        ("(x)", "(x, *, y)", "y is new and has no default"),
        ("(*args)", "(args=())", "*args no longer takes the same arguments"),
        ("(*args)", "(first=None, *args)", "*args no longer takes the same arguments"),
        ("(**options)", "()", "**kwargs is gone"),
        ("(f, /, **options)", "(f, **options)", "f takes a keyword from **kwargs"),
    ],
)
def test_a_signature_may_not_refuse_or_rebind_a_call(old, new, reason):
    assert reason in signatures.breaks(old, new)


ARGUMENTS = {
    "source": {},
    "target": {},
    "--block-size -b": {"type": float},
    "--scheme": {"choices": ["int8", "int4"], "default": "int8"},
    "--keep": {"action": "append"},
    "--quiet": {"action": "store_true"},
}


def parser(changes, command="pack"):
    """Return a parser of `ARGUMENTS`, which `changes` replaces, adds to, or removes by a value of None."""
    outer = argparse.ArgumentParser(prog="tool")
    inner = outer.add_subparsers(required=True).add_parser(command)
    for names, options in (ARGUMENTS | changes).items():
        if options is not None:
            inner.add_argument(*names.split(), **options)
    return outer


def broken_by(new):
    return [line for line in command_lines.lines(parser({})) if list(command_lines.breaks(line, new))]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"--new": {}, "extra": {"nargs": "?"}},
        {"target": {"nargs": "?"}},
        {"--scheme": {"choices": ["nf4", "int4", "int8"], "default": "int8"}},
        {"--scheme": {"default": "int8", "dest": "renamed"}},
        {"--block-size -b": None, "--group --block-size -b": {}},
    ],
)
def test_a_command_line_may_grow(changes):
    assert broken_by(parser(changes)) == []


@pytest.mark.parametrize(
    ("changes", "line"),
    [
        ({"--block-size -b": None, "--group -b": {}}, " SOURCE TARGET --block-size 1"),
        ({"--block-size -b": None, "--block-size": {}}, " SOURCE TARGET -b 1"),
        ({"--block-size -b": {"type": int}}, " SOURCE TARGET --block-size 0.5"),
        ({"--scheme": {"choices": ["int8"], "default": "int8"}}, " SOURCE TARGET --scheme int4"),
        ({"--scheme": {"default": "int4"}}, ": --scheme defaults to 'int8'"),
        ({"--keep": {}}, ": --keep may be repeated"),
        ({"--quiet": {}}, " SOURCE TARGET --quiet"),
        ({"--new": {"required": True}}, " SOURCE TARGET"),
        ({"extra": {}}, " SOURCE TARGET"),
        ({"target": None}, " SOURCE TARGET"),
        ({"source": {"metavar": "TARGET"}, "target": {"metavar": "SOURCE"}}, ": argument 1 is SOURCE"),
    ],
)
def test_a_command_line_may_not_shrink(changes, line):
    assert f"$ tool pack{line}" in broken_by(parser(changes))


def test_a_command_may_not_be_renamed():
    assert "$ tool pack SOURCE TARGET" in broken_by(parser({}, "shrink"))


@pytest.mark.parametrize(
    ("line", "reasons"),
    [
        ("nbtensor.nn.Linear.parameters(recurse=True)", []),  # inherited
        ("nbtensor.Tensor.gone", ["it is no longer public"]),
        ("nbtensor.gone.f(x)", ["it is no longer public"]),
        ("nbtensor.cuda.devices", ["it is no longer public"]),  # imported there, but not exported
        ("nbtensor.Tensor.size()", ["it can no longer be called"]),
        ("nbtensor.Tensor.numpy", ["it has become a function"]),
        ("nbtensor.get_num_threads(pool)", ["pool is gone"]),
        ("$ nbtensor info --gone", ["nbtensor: error: unrecognized arguments: --gone"]),
    ],
)
def test_a_pinned_line_is_checked_against_the_package(line, reasons):
    assert list(pins.breaks(line)) == reasons


def test_make_docs_adds_lines_and_cannot_hide_a_break(monkeypatch):
    before, written = pins.pinned(), {}
    monkeypatch.setattr(
        type(pins.PINNED), "write_text", lambda path, text, *_, **__: written.update({path: text})
    )
    monkeypatch.setattr(nbt, "__all__", [name for name in nbt.__all__ if name != "tile"])
    monkeypatch.setattr(nbt.cuda.device_name, "__defaults__", ("cuda:1",))
    runpy.run_path(pins.PINNED.parents[1] / "tools/pins.py", run_name="__main__")
    after = written[pins.PINNED].splitlines()
    after.remove("nbtensor.cuda.device_name(device='cuda:1')")
    assert after == before
    assert [line.partition("(")[0] for line in pins.broken()] == [
        "nbtensor.tile",
        "nbtensor.cuda.device_name",
    ]
