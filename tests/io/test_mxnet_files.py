"""MXNet's files, from bytes that are laid out here, and `nbtensor convert`."""

import contextlib
import struct
import tracemalloc

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._cli.main import main
from nbtensor.compat.mxnet import nd
from tests.checks import assert_same

FLAGS = [
    "float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool", "int16", "uint16", "uint32",
    "uint64", "bfloat16",
]  # fmt: skip
MATRIX = np.float32([[0, 1.5, 0], [0, 0, 0], [-2, 0, 3]])


def sizes(shape):
    return struct.pack(f"<i{len(shape)}q", len(shape), *shape)


def placed(dtype):
    return struct.pack("<3i", 1, 0, FLAGS.index(dtype.name))


def dense(x, version=2):
    if version == 0:
        head = struct.pack(f"<{x.ndim + 1}I", x.ndim, *x.shape)
    else:
        head = struct.pack("<I", 0xF993FAC7 + version) + bytes(4 * (version > 1)) + sizes(x.shape)
    return head + placed(x.dtype) + x.tobytes()


def sparse(shape, values, *indices):
    values, indices = np.float32(values), [np.int64(index) for index in indices]
    head = (
        struct.pack("<Ii", 0xF993FAC9, len(indices))
        + sizes(values.shape)
        + sizes(shape)
        + placed(values.dtype)
    )
    layouts = b"".join(struct.pack("<i", 6) + sizes(index.shape) for index in indices)
    return head + layouts + b"".join(part.tobytes() for part in (values, *indices))


def file(*arrays, names=()):
    texts = b"".join(struct.pack("<Q", len(name.encode())) + name.encode() for name in names)
    return (
        struct.pack("<3Q", 0x112, 0, len(arrays)) + b"".join(arrays) + struct.pack("<Q", len(names)) + texts
    )


ROWS, CSR = sparse((3, 3), MATRIX[::2], [0, 2]), sparse((3, 3), [1.5, -2, 3], [0, 1, 1, 3], [1, 0, 2])
EVERY = file(
    *(dense(MATRIX, version) for version in range(4)), ROWS, CSR, names=["a", "b", "c", "d", "e", "arg:é"]
)


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(content, **options):
    with open("file", "wb") as out:
        out.write(content)
    return nbt.load("file", **options)


@pytest.mark.parametrize("mmap", [False, True])
def test_every_version_and_kind_of_storage_loads(mmap):
    found = loaded(EVERY, mmap=mmap)
    assert list(found) == ["a", "b", "c", "d", "e", "arg:é"]
    for x in [*found.values(), *(x.to_tensor() for x in nd.load_frombuffer(EVERY).values())]:
        assert_same(x, MATRIX)


def test_every_dtype_loads_and_saves_to_the_same_bytes():
    arrays = [abs(MATRIX).astype(getattr(nbt, name)) for name in FLAGS]
    for x, expected in zip(loaded(content := file(*map(dense, arrays))), arrays, strict=True):
        assert_same(x, expected)
    nd.save("again", nd.load("file"))
    with open("again", "rb") as again:
        assert again.read() == content


@pytest.mark.parametrize("version", [2, 3])
def test_scalars_load(version):
    scalar, matrix = loaded(file(dense(np.array(2.5), version), dense(MATRIX, version)))
    assert_same(scalar, np.array(2.5))
    assert_same(matrix, MATRIX)


def test_every_truncation_is_refused():
    for size in range(len(EVERY)):
        with pytest.raises(ValueError):
            nd.load_frombuffer(EVERY[:size])


def test_changed_bytes_load_or_are_refused_in_bounded_memory():
    random, loads = np.random.default_rng(0), 0
    tracemalloc.start()
    for _ in range(1500):
        content = np.frombuffer(EVERY, np.uint8).copy()
        content[random.integers(8, len(content), 2)] = random.choice([0, 1, 2, 127, 128, 255], 2)
        with contextlib.suppress(ValueError):
            loads += len(nd.load_frombuffer(content.tobytes())) == 6
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < loads < 1500 and peak < 150e6


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (sparse((3, 3), MATRIX[:1], [3]), "outside its shape"),
        (sparse((3, 3), MATRIX[:1], [-1]), "outside its shape"),
        (sparse((3, 3), MATRIX[:2], [1, 1]), "repeated"),
        (sparse((3, 4), MATRIX[:1], [0]), "do not fit"),
        (sparse((2, 3), [1, 2], [0, 3, 2], [0, 1]), "row pointers"),
        (sparse((1 << 40, 3), MATRIX[:1], [0]), "over the limit"),
    ],
    ids=range(6),
)
def test_sparse_arrays_are_checked(array, cause):
    with pytest.raises(ValueError, match=cause):
        loaded(file(array))


def test_a_failed_save_leaves_the_old_file():
    nd.save("file", {"old": nd.ones(2)})
    with pytest.raises(TypeError, match="NDArrays"):
        nd.save("file", {"new": MATRIX})
    assert list(nd.load("file")) == ["old"]


@pytest.mark.parametrize("names", [(), ("arg:w", "aux:é")])
def test_converting_through_every_format_gives_the_same_bytes(names):
    loaded(content := file(dense(MATRIX), dense(np.arange(3)), names=names))
    for pair in (["file", "a.safetensors"], ["a.safetensors", "b.npz"], ["b.npz", "c", "--to", "mxnet"]):
        main(["convert", *pair])
    with np.load("b.npz") as archive, open("c", "rb") as last:
        assert np.array_equal(archive[names[0] if names else "arr_0"], MATRIX)
        assert last.read() == content


@pytest.mark.parametrize(
    ("target", "cause"),
    [("out.txt", "--to"), ("out.npz", "'step' is not a tensor"), ("in.safetensors", "is the input")],
)
def test_a_conversion_that_would_lose_something_is_refused(target, cause, capsys, tmp_path):
    nbt.save("in.safetensors", {"step": 1, "w": MATRIX})
    with pytest.raises(SystemExit, match="1"):
        main(["convert", "in.safetensors", target])
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.safetensors"]
