"""Other libraries' files, and damaged ones."""

import io
import json
import os
import pickle
import struct
import sys
import tracemalloc
import zipfile

import gguf
import numpy as np
import pytest
import safetensors.numpy

import nbtensor as nbt
from nbtensor import quant
from tests.checks import assert_same
from tests.io.samples import NARROW, RAMP, described, write_narrow, write_safetensors
from tests.quant.references import FLOAT8, GGUF


def write_gguf(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "bc"])
    writer.add_token_scores([0.0, 1.0])
    writer.add_tensor("half", RAMP.astype(np.float16))
    for kind in (*GGUF.values(), gguf.GGMLQuantizationType.Q5_1, gguf.GGMLQuantizationType.BF16):
        writer.add_tensor(kind.name, gguf.quants.quantize(RAMP, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def with_file(write):
    def run(path):
        with open(path, "wb") as file:
            write(file)

    return run


WRITERS = {
    "ours": lambda path: nbt.save(path, {"q": quant.quantize(RAMP, "q4_0"), "x": [nbt.ones(2), 1.5]}),
    "safetensors": lambda path: safetensors.numpy.save_file({"a": RAMP, "b": np.arange(3)}, path),
    "npy": with_file(lambda file: np.save(file, RAMP)),
    "npz": with_file(lambda file: np.savez(file, a=RAMP, b=np.arange(3))),
    "deflated": with_file(lambda file: np.savez_compressed(file, a=RAMP)),
    "gguf": write_gguf,
}
mapped_or_not = pytest.mark.parametrize("mmap", [False, True])


@mapped_or_not
def test_safetensors_with_bfloat16_and_float8(tmp_path, mmap):
    arrays = {
        name: RAMP.astype(kind) for name, kind in (FLOAT8 | {"brain": nbt.bfloat16, "wide": np.int64}).items()
    }
    safetensors.numpy.save_file(arrays, tmp_path / "f")
    for name, value in nbt.load(tmp_path / "f", mmap=mmap).items():
        assert_same(
            value.dequantize() if name in FLOAT8 else value,
            arrays[name].astype(np.float32) if name in FLOAT8 else arrays[name],
        )


def test_shards_by_their_index_or_their_directory(tmp_path):
    for name in "ab":
        safetensors.numpy.save_file({name: RAMP}, tmp_path / f"{name}.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"b": "b.safetensors", "a": "a.safetensors"}}, indent=2))
    for path in (index, tmp_path):
        assert described(nbt.load(path)) == described({"b": nbt.asarray(RAMP), "a": nbt.asarray(RAMP)})
    for shard, message in (
        ("c.safetensors", "is missing"),
        ("../a.safetensors", "outside"),
        ("a.safetensors", "does not have"),
    ):
        index.write_text(json.dumps({"weight_map": {"b": shard}}))
        with pytest.raises(ValueError, match=message):
            nbt.load(index)


@mapped_or_not
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpy_files_of_any_order(tmp_path, mmap, save):
    arrays = {
        "columns": RAMP.T,
        "swapped": RAMP.astype(">f8"),
        "one": np.array(1j),
        "none": np.zeros((0, 2), bool),
    }
    save(tmp_path / "f.npz", names=np.array(["a", "bé"]), **arrays)
    found = nbt.load(tmp_path / "f.npz", mmap=mmap)
    assert found["names"] == ["a", "bé"]
    for name, array in arrays.items():
        np.save(tmp_path / "f.npy", array)
        assert (
            described(found[name])
            == described(nbt.load(tmp_path / "f.npy", mmap=mmap))
            == described(nbt.asarray(array))
        )


@mapped_or_not
def test_gguf(tmp_path, mmap):
    write_gguf(tmp_path / "f")
    found = nbt.load(tmp_path / "f", mmap=mmap)
    assert_same(found.pop("half"), RAMP.astype(np.float16))
    schemes = {name: value.scheme for name, value in found.items() if hasattr(value, "scheme")}
    assert schemes == {"Q8_0": "q8_0", "Q4_0": "q4_0", "MXFP4": "mxfp4"} and len(found) == len(GGUF) + 2
    for name, value in found.items():
        kind = gguf.GGMLQuantizationType[name]
        values = value.dequantize() if name in schemes else value.astype("float32")
        assert_same(values, gguf.quants.dequantize(gguf.quants.quantize(RAMP, kind), kind))


def test_gguf_without_its_extra_says_what_to_install(tmp_path, monkeypatch):
    write_gguf(tmp_path / "f")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match=r"nbtensor\[gguf\]"):
        nbt.load(tmp_path / "f")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


def torch_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(Trap()))


@pytest.mark.parametrize(
    "write",
    [
        lambda f: np.save(f, np.array([Trap()])),
        lambda f: np.savez(f, np.array([Trap()])),
        lambda f: pickle.dump(Trap(), f),
        torch_zip,
    ],
)
def test_nothing_is_unpickled(tmp_path, write):
    with_file(write)(tmp_path / "f")
    with pytest.raises(ValueError, match="nothing is unpickled"):
        nbt.load(tmp_path / "f")


@pytest.mark.parametrize("kind", WRITERS)
def test_every_truncation_raises(tmp_path, kind):
    WRITERS[kind](tmp_path / "f")
    data = (tmp_path / "f").read_bytes()
    for size in range(len(data) - 1 if kind != "gguf" else len(data) - 32, -1, -1):  # GGUF ends in padding
        os.truncate(tmp_path / "f", size)
        with pytest.raises(ValueError, match=r"cannot load .*truncated"):
            nbt.load(tmp_path / "f")


@pytest.mark.parametrize("kind", WRITERS)
def test_changed_bytes_raise_or_load_in_little_memory(tmp_path, kind):
    WRITERS[kind](tmp_path / "f")
    data, whole, random = (
        (tmp_path / "f").read_bytes(),
        described(nbt.load(tmp_path / "f")),
        np.random.default_rng(0),
    )
    tracemalloc.start()
    try:
        for _ in range(400):
            changed = bytearray(data)
            changed[random.integers(len(data))] = random.choice([0, 255, 127, *b'9"[-', random.integers(256)])
            (tmp_path / "f").write_bytes(changed)
            try:
                found = nbt.load(tmp_path / "f")
            except ValueError as error:
                assert str(error).startswith("cannot load")
            else:
                assert kind != "ours" or described(found) == whole
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": [2**40], "data_offsets": [0, 2**42]}, "would end at byte"),
        ({"shape": [2**40]}, "needs 4,398,046,511,104 bytes, but has 4"),
        ({"shape": [0, 2**62], "data_offsets": [0, 0]}, "impossible shape"),
        ({"shape": [-1]}, "impossible shape"),
        ({"data_offsets": [-4, 0]}, "starts at byte"),
        ({"dtype": "F3"}, "cannot hold"),
        ({"dtype": "F4"}, "ends within a byte"),
        ({"shape": [1] * 65}, "impossible shape"),
    ],
)
def test_a_header_that_claims_too_much(tmp_path, fields, message):
    write_safetensors(
        tmp_path / "f", {"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | fields}, bytes(4)
    )
    with pytest.raises(ValueError, match=message):
        nbt.load(tmp_path / "f")


def test_numpy_and_gguf_headers_that_claim_too_much(tmp_path):
    with open(tmp_path / "npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (2**40,)}
        )
    with zipfile.ZipFile(tmp_path / "npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "npy", "a.npy")
    (tmp_path / "gguf").write_bytes(b"GGUF" + struct.pack("<IQQQ1sIIQ", 3, 0, 1, 1, b"a", 9, 0, 2**50))
    for name in ("npy", "npz", "gguf"):
        with pytest.raises(ValueError, match="truncated or damaged"):
            nbt.load(tmp_path / name)


def test_an_npz_whose_directory_hides_an_array(tmp_path):
    np.savez(tmp_path / "f.npz", a=np.ones(2), b=np.ones(2))
    data = bytearray((tmp_path / "f.npz").read_bytes())
    data[data.index(b"PK\1\2") + 32] ^= 128
    (tmp_path / "f.npz").write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        nbt.load(tmp_path / "f.npz")


def test_a_directory_with_a_lone_shard_or_two_checkpoints(tmp_path):
    nbt.save(tmp_path / "model-00001-of-00002.safetensors", {"a": nbt.ones(1)})
    with pytest.raises(ValueError, match="shards but no index"):
        nbt.load(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {}}')
    nbt.save(tmp_path / "small.safetensors", 1)
    with pytest.raises(ValueError, match="2 safetensors checkpoints"):
        nbt.load(tmp_path)


@mapped_or_not
def test_safetensors_types_that_tensors_lack(tmp_path, mmap):
    write_narrow(tmp_path / "f")
    found = nbt.load(tmp_path / "f", mmap=mmap)
    found["F8_E4M3"] = found["F8_E4M3"].dequantize()
    for code, (_, _, values) in NARROW.items():
        assert_same(found[code], values)


@pytest.mark.parametrize("lead", [b" ", b"\r\n\t", b" " * 100])
def test_white_space_before_a_safetensors_header(tmp_path, lead):
    write_safetensors(
        tmp_path / "f", {"a": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}, b"\7", lead
    )
    assert_same(nbt.load(tmp_path / "f")["a"], safetensors.numpy.load_file(tmp_path / "f")["a"])


def test_big_endian_gguf_is_named(tmp_path):
    (tmp_path / "f").write_bytes(b"GGUF" + struct.pack(">IQQ", 3, 0, 0))
    with pytest.raises(ValueError, match="is big-endian"):
        nbt.load(tmp_path / "f")


@pytest.mark.parametrize(
    ("more", "cause"), [(np.save, "several arrays"), (lambda f, _: f.write(b"ab"), "2 bytes follow")]
)
def test_what_follows_an_npy_array_is_named(tmp_path, more, cause):
    with open(tmp_path / "f", "wb") as file:
        np.save(file, RAMP)
        more(file, RAMP)
    with pytest.raises(ValueError, match=cause):
        nbt.load(tmp_path / "f")


@mapped_or_not
def test_an_npz_with_folders_and_other_files(tmp_path, mmap):
    np.save(array := io.BytesIO(), RAMP)
    with zipfile.ZipFile(tmp_path / "f", "w") as archive:
        archive.mkdir("layer")
        archive.writestr("layer/w.npy", array.getvalue())
        archive.writestr("__MACOSX/layer/._w.npy", b"\0\5\x16\7")
        archive.writestr("config.json", "{}")
        archive.writestr("labels.pkl", pickle.dumps(Trap()))
    found = nbt.load(tmp_path / "f", mmap=mmap)
    assert_same(found.pop("layer/w"), RAMP)
    with np.load(tmp_path / "f") as theirs:
        assert found == {name: theirs[name] for name in ("config.json", "labels.pkl")}


def test_a_zip_file_without_arrays_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "f", "w") as archive:
        archive.writestr("model.safetensors", b"weights")
    with pytest.raises(ValueError, match="unpack it"):
        nbt.load(tmp_path / "f")
