"""`nbtensor quantize`, `nbtensor convert` and `nbtensor inspect`."""

import os
import re
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import nbtensor as nbt
from nbtensor import quant
from nbtensor._cli.main import main
from tests.checks import assert_same
from tests.io.samples import NARROW, write_narrow
from tests.quant.references import normal, round_trip


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = {
        "w": normal(40, 64),
        "conv": normal(8, 4, 3, 3),
        "bias": normal(40),
        "ids": np.ones((2, 64), int),
    }
    safetensors.numpy.save_file(arrays | {"embed.w": normal(9, 64)}, "in", {"licence": "MIT"})
    return arrays


def failure(capsys, *arguments):
    with pytest.raises(SystemExit, match="1"):
        main(arguments)
    return capsys.readouterr().err


def test_matrices_are_quantized_and_the_rest_is_kept(checkpoint, capsys):
    main(["quantize", "in", "out", "--scheme", "int4", "--keep", "embed*"])
    found, report = nbt.load("out"), capsys.readouterr().out
    assert_same(found["w"].dequantize(), round_trip(checkpoint["w"], "int4"))
    assert_same(found["conv"].dequantize(), round_trip(checkpoint["conv"], "int4", (1, 2, 3)))
    assert_same(found["embed.w"], normal(9, 64))
    assert_same(found["ids"], checkpoint["ids"])
    assert re.search(
        rf"\nw +10.2 kB +1.4 kB  {quant.error(checkpoint['w'], found['w']).relative:.2%}", report
    )
    assert re.search(r"\nbias +160 B +160 B  kept: not a matrix", report)
    with safetensors.safe_open("out", "np") as file:
        assert file.metadata()["licence"] == "MIT"


def test_a_quantized_file_can_be_inspected_and_quantized_again(checkpoint, capsys):
    main(["quantize", "in", "out", "--scheme", "q4_0"])
    main(["quantize", "out", "again"])
    main(["inspect", "again"])
    report = capsys.readouterr().out
    assert "kept: not whole blocks" in report and "kept: quantized already" in report
    assert (
        re.search(r"\nw +q4_0 +1.4 kB  \(40, 64\)", report)
        and "nbtensor 1: 5 tensors, 3,592 values" in report
    )


def test_control_characters_in_names_are_escaped(tmp_path, capsys):
    nbt.save(tmp_path / "f", {"\x1b[2J\n[red]é\u202e": normal(2, 64), "note": "\x1b]0;"})
    main(["inspect", str(tmp_path / "f")])
    main(["quantize", str(tmp_path / "f"), str(tmp_path / "g")])
    report = capsys.readouterr().out
    assert report.count(r"\x1b[2J\n[red]é\u202e") == 2 and "\x1b" not in report


def test_failures_are_one_line_and_lose_nothing(checkpoint, capsys):
    nbt.save("out", 1)
    nbt.save("bad", {"w": np.full((2, 64), np.nan)})
    assert "is the input" in failure(capsys, "quantize", "in", "./in")
    assert "always symmetric" in failure(capsys, "quantize", "in", "out", "--scheme", "nf4", "--asymmetric")
    assert "matches no tensor" in failure(capsys, "quantize", "in", "out", "--keep", "W")
    assert "in 'w', the value at (0, 0) is nan" in failure(capsys, "quantize", "bad", "out")
    assert "'absent'" in failure(capsys, "inspect", "absent")
    assert (nbt.load("out"), sorted(os.listdir())) == (1, ["bad", "in", "out"])


def test_memory_is_set_by_the_largest_tensor(checkpoint):
    nbt.save("large", [normal(500 + 20 * k, 512) for k in range(30)])
    main(["quantize", "large", "out"])  # which compiles
    tracemalloc.start()
    try:
        main(["quantize", "large", "out"])
        assert tracemalloc.get_traced_memory()[1] < 4 * 1080 * 512 * 4 < os.path.getsize("large") / 5
    finally:
        tracemalloc.stop()


def test_the_input_is_recognized_through_a_tilde(checkpoint, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    assert "is the input" in failure(capsys, "quantize", "in", "~/in")


def test_quantizing_under_the_suffix_of_another_format_warns(checkpoint, capsys):
    main(["quantize", "in", "out.gguf"])
    assert "warning: 'out.gguf' is written in safetensors format" in capsys.readouterr().err
    assert nbt.load("out.gguf")["w"].scheme == "int8"


def test_inspect_reads_no_strings(checkpoint, capsys):
    np.savez_compressed("f.npz", words=np.full(200_000, "some words"))
    tracemalloc.start()
    try:
        main(["inspect", "f.npz"])
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert capsys.readouterr().out.splitlines()[0].split() == ["words", "str", "8.0", "MB", "(200000,)"]


@pytest.mark.parametrize("command", ["convert", "quantize"])
def test_strings_are_carried_over_and_other_files_are_refused(checkpoint, capsys, command):
    np.savez("f.npz", words=np.array(["a", "bé"]))
    main([command, "f.npz", "out.safetensors"])
    assert nbt.load("out.safetensors") == {"words": ["a", "bé"]}
    with zipfile.ZipFile("f.npz", "a") as archive:
        archive.writestr("config.json", "{}")
    assert "'config.json' is a file in the archive" in failure(capsys, command, "f.npz", "out.safetensors")


@pytest.mark.parametrize("codes", [list(NARROW), ["C64"], ["F8_E4M3"], ["F8_E8M0"], ["F32"]], ids="+".join)
def test_converting_safetensors_keeps_names_types_and_bytes(checkpoint, codes):
    write_narrow(Path("narrow"), codes)
    main(["convert", "narrow", "out.safetensors"])
    before, after = (
        dict(safetensors.deserialize(Path(name).read_bytes())) for name in ("narrow", "out.safetensors")
    )
    assert after == before
    with safetensors.safe_open("out.safetensors", "np") as file:
        assert file.metadata()["format"] == "pt" and ("nbtensor.crc32" in file.metadata()) == (
            codes == ["F32"]
        )
