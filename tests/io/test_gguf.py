"""Writing GGUF. The `gguf` package's reader, and files that are packed by hand, are the references."""

import os
import struct
import sys
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy

import nbtensor as nbt
from nbtensor._cli.main import main
from nbtensor.io import load_metadata, save_gguf
from nbtensor.quant import quantize
from tests.checks import assert_same, run_python
from tests.io.test_commands import failure
from tests.io.test_shards import write_gguf_shards
from tests.quant.references import normal

Type, FileType = gguf.GGMLQuantizationType, gguf.LlamaFileType
WEIGHT = normal(4, 256)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(data):
    return struct.pack("<Q", len(data)) + data


def array(kind, *items):
    return struct.pack("<IQ", kind, len(items)) + b"".join(items)


PAIRS = {
    b"general.architecture": (8, text(b"llama")),
    b"general.alignment": (4, struct.pack("<I", 64)),
    b"general.file_type": (4, struct.pack("<I", FileType.MOSTLY_Q4_K_M)),
    **{code.encode(): (kind, struct.pack(f"<{code}", 1)) for kind, code in enumerate("BbHhIif?")},
    b"Q": (10, b"\xff" * 8),
    b"q": (11, b"\xff" * 8),
    b"d": (12, struct.pack("<d", 0.1)),
    b"signalling nan": (6, b"\x01\x00\x80\x7f"),
    b"nothing": (8, text(b"")),
    b"not utf-8": (8, text(b"\xff")),
    b"tokens": (9, array(8, text("é\n".encode()), text(b"\xc3"), text(b""))),
    b"bools": (9, array(7, b"\1", b"\0")),
    **{b"no %d" % kind: (9, array(kind)) for kind in (3, 8, 9)},
    b"nested": (9, array(9, array(0, b"\7"), array(8, text(b"a")), array(9, array(12)))),
}


def write_by_hand(path, tensors):
    """`tensors` has a type, a shape and bytes for each name."""
    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(PAIRS))
    head += b"".join(text(key) + struct.pack("<I", kind) + value for key, (kind, value) in PAIRS.items())
    body = b""
    for name, (kind, shape, data) in tensors.items():
        head += text(name.encode()) + struct.pack(
            f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, len(body)
        )
        body += data + bytes(-len(data) % 64)
    Path(path).write_bytes(head + bytes(-len(head) % 64) + body)


def blocks(kind):
    """Arbitrary bytes, which decode to finite values."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    return kind, (2, 256), np.random.default_rng(0).integers(0, 60, 512 // block * size, np.uint8).tobytes()


def read(path):
    reader = gguf.GGUFReader(path)
    return {x.name: x for x in reader.tensors}, {key: x.contents() for key, x in reader.fields.items()}


def test_converting_gguf_changes_no_byte():
    tensors = {kind.name: blocks(kind) for kind in Type}
    write_by_hand("in", tensors | {"scalar": (Type.F32, (), b"abcd"), "empty": (Type.Q4_K, (0, 256), b"")})
    main(["convert", "in", "out.gguf"])
    assert Path("out.gguf").read_bytes() == Path("in").read_bytes()


def test_metadata_comes_to_python_with_its_types_and_goes_back():
    write_by_hand("in", {})
    found = load_metadata("in")
    assert [type(found[code]) for code in "BhfQ?"] == [np.uint8, np.int16, np.float32, np.uint64, np.bool]
    assert (found["Q"], found["q"], found["d"], found["tokens"][0]) == (2**64 - 1, -1, 0.1, "é\n")
    assert (found["no 3"].dtype, found["no 8"], found["no 9"], found["nested"][1]) == ("int16", [], (), ["a"])
    save_gguf("out.gguf", {}, found)
    assert Path("out.gguf").read_bytes() == Path("in").read_bytes()


@pytest.mark.parametrize("command", ["convert", "quantize"])
def test_metadata_survives_safetensors(command):
    write_by_hand("in", {"w": blocks(Type.Q8_0)})
    main([command, "in", "between.safetensors"])
    with safetensors.safe_open("between.safetensors", "np") as file:
        assert (file.metadata()["general.architecture"], file.metadata()["d"]) == ("llama", "0.1")
    main(["convert", "between.safetensors", "out.gguf"])
    found = load_metadata("out.gguf")
    assert found.pop("general.quantization_version") == 2
    assert repr(found) == repr(load_metadata("in") | {"general.file_type": np.uint32(FileType.MOSTLY_Q8_0)})
    assert_same(nbt.load("out.gguf")["w"].dequantize(), nbt.load("in")["w"].dequantize())


def test_losing_metadata_or_lacking_it_gives_a_warning(capsys):
    write_by_hand("in", {"w": blocks(Type.F32)})
    main(["convert", "in", "out.npz"])
    assert "the metadata and any vocabulary are left out" in capsys.readouterr().err
    main(["convert", "out.npz", "out.gguf"])
    assert "has only tensors" in capsys.readouterr().err


def test_shards_are_joined():
    main(["convert", str(write_gguf_shards(Path(), 5, 2, small_first_shard=True)[2]), "whole.gguf"])
    tensors, fields = read("whole.gguf")
    assert {name: x.data.item() for name, x in tensors.items()} == {f"t{k}": k for k in range(5)}
    assert [key for key in fields if not key.startswith("GGUF.")] == ["general.architecture"]


def test_q5_0_still_loads_as_floats():
    save_gguf("a.gguf", {"w": quantize(WEIGHT, "q5_0")})
    assert_same(nbt.load("a.gguf")["w"], quantize(WEIGHT, "q5_0").dequantize())


@pytest.mark.parametrize("scheme", ["q8_0", "q6_0", "q5_0", "q4_0", "mxfp4"])
def test_quantized_tensors_keep_their_values(scheme):
    weight = quantize(np.vstack([WEIGHT, 0 * WEIGHT]), scheme)[::2]
    save_gguf("a.gguf", {"w": weight})
    found = read("a.gguf")[0]["w"]
    assert found.tensor_type.name == scheme.upper().replace("6", "8")
    assert_same(weight.dequantize(), gguf.quants.dequantize(found.data, found.tensor_type))


def test_plain_tensors_and_pythons_values():
    tensors = {name: nbt.asarray(WEIGHT).astype(name).T[::2] for name in ("float16", "bfloat16", "int64")}
    values = {"u": 3, "i": -3, "q": 2**40, "f": 0.5, "b": True, "is": [1, 2], "fs": [1, 0.5], "ss": ["a"]}
    save_gguf("a.gguf", tensors, values)
    found, fields = read("a.gguf")
    assert {key: fields[key] for key in values} == values
    kinds = [x.dtype.name for x in load_metadata("a.gguf").values() if not isinstance(x, list)]
    assert kinds == ["uint32", "int32", "int64", "float32", "bool", "int32", "float32"]
    for name, x in tensors.items():
        assert found[name].data.tobytes() == x.numpy().tobytes() and found[name].shape.tolist() == [4, 128]


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        (lambda: {"w": quantize(WEIGHT, "int8")}, None, ValueError, "'w' is quantized as int8"),
        (lambda: {"w": quantize(WEIGHT[:, :40], "mxfp4")}, None, ValueError, "whole blocks"),
        (lambda: {"w": WEIGHT > 0}, None, ValueError, "'w' is bool"),
        (lambda: {"step": 3}, None, TypeError, "map strings to tensors"),
        (lambda: [WEIGHT], None, TypeError, "must be a dict"),
        (dict, {"general.alignment": 48}, ValueError, "power of two"),
        (dict, {1: 1}, TypeError, "keys"),
        *(
            (dict, {"a": x}, TypeError, "metadata 'a'")
            for x in (None, {}, 1j, 2**70, ["a", 1], [1, "a"], b"a")
        ),
    ],
)
def test_what_gguf_cannot_hold_is_refused_and_the_old_file_stays(tensors, metadata, error, message):
    Path("a.gguf").write_text("old")
    with pytest.raises(error, match=f"save_gguf: .*{message}"):
        save_gguf("a.gguf", tensors(), metadata)
    assert (os.listdir(), Path("a.gguf").read_text()) == (["a.gguf"], "old")


def test_quantizing_a_model_keeps_its_metadata_and_what_must_stay(capsys):
    floats = ["position_embd.weight", "blk.0.ffn_gate_inp.weight", "blk.0.ssm_a", "blk.0.attn_q_norm.weight"]
    names = ["blk.0.attn_q.weight", "blk.0.attn_k.weight", *floats]
    tensors = dict.fromkeys(names[:2], (Type.F32, WEIGHT.shape, WEIGHT.tobytes()))
    for name in floats:
        write_by_hand("in", tensors | {name: tensors[names[0]], "output.weight": blocks(Type.Q6_K)})
        main(["quantize", "in", "out.gguf", "--scheme", "q5_0"])
        main(["inspect", "out.gguf"])
        kinds = [line.split()[1] for line in capsys.readouterr().out.splitlines()[-5:-1]]
        assert kinds == ["q5_0", "q5_0", "float32", "q6_k"]
    data, found = Path("out.gguf").read_bytes(), load_metadata("out.gguf")
    assert gguf.quants.quantize(WEIGHT, Type.Q5_0).tobytes() in data and blocks(Type.Q6_K)[2] in data
    changed = {
        "general.file_type": np.uint32(FileType.MOSTLY_Q5_0),
        "general.quantization_version": np.uint32(2),
    }
    assert repr(found) == repr(load_metadata("in") | changed)


@pytest.mark.parametrize(
    ("tree", "scheme", "reason"),
    [
        ({"w": WEIGHT}, "int4", "GGUF has no int4"),
        ({"w": WEIGHT, "step": 1}, "q8_0", "'step' is not a tensor"),
    ],
)
def test_only_the_flag_makes_quantize_insist_on_gguf(capsys, tree, scheme, reason):
    nbt.save("in", tree)
    assert reason in failure(capsys, "quantize", "in", "out", "--scheme", scheme, "--to", "gguf")
    main(["quantize", "in", "out.gguf", "--scheme", scheme])
    assert reason in capsys.readouterr().err and nbt.load("out.gguf")["w"].scheme == scheme


def test_quantize_keeps_a_nested_tree_and_needs_no_extra(monkeypatch):
    nbt.save("in", {"layers": [WEIGHT]})
    main(["quantize", "in", "out.gguf", "--scheme", "q8_0"])
    assert nbt.load("out.gguf")["layers"][0].scheme == "q8_0"
    nbt.save("in", {"w": WEIGHT})
    monkeypatch.setitem(sys.modules, "gguf", None)
    main(["quantize", "in", "out.gguf", "--scheme", "q8_0"])
    assert nbt.load("out.gguf")["w"].scheme == "q8_0"


def test_a_failure_midway_leaves_the_old_file(capsys):
    nbt.save("in", {"a": WEIGHT, "b": WEIGHT * np.nan})
    Path("out.gguf").write_text("old")
    assert "in 'b'" in failure(capsys, "quantize", "in", "out.gguf", "--scheme", "q8_0")
    assert (sorted(os.listdir()), Path("out.gguf").read_text()) == (["in", "out.gguf"], "old")


def test_one_tensor_is_held_at_a_time():
    save_gguf("in.gguf", dict.fromkeys(map(str, range(20)), np.zeros(1 << 18, np.float32)))
    tracemalloc.start()
    try:
        main(["convert", "in.gguf", "out.gguf"])
        assert tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()


def test_a_disk_that_fills_near_the_end_leaves_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    path, tensors = tmp_path / "model.gguf", {"weight": WEIGHT, "norm": normal(576)}
    save_gguf(path, tensors)
    whole, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    code = f"""
        import resource
        tensors = nbt.load({str(path)!r})
        resource.setrlimit(resource.RLIMIT_FSIZE, ({len(whole) - 100}, {limits[1]}))
        try:
            nbt.io.save_gguf({str(path)!r}, tensors)
        except OSError:
            print("refused")
    """
    assert run_python(code) == "refused"
    assert path.read_bytes() == whole


def test_metadata_gets_the_types_that_hold_it(tmp_path):
    save_gguf(
        tmp_path / "a.gguf", {"weight": WEIGHT}, {"general.alignment": np.int64(64), "ids": [2**63 + 1, 1]}
    )
    assert gguf.GGUFReader(tmp_path / "a.gguf").alignment == 64
    assert load_metadata(tmp_path / "a.gguf")["ids"].tolist() == [2**63 + 1, 1]
