"""Checkpoints of several files, and directories."""

import gc
import json
import sys

import gguf
import numpy as np
import pytest
import safetensors.numpy

import nbtensor as nbt
from nbtensor._cli.main import main
from nbtensor.io import _formats
from tests.checks import run_python


def write_gguf_shards(folder, count, per_shard, **options):
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama", split_max_tensors=per_shard, **options)
    for k in range(count):
        writer.add_tensor(f"t{k}", np.float32([k]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("*.gguf"))


def write_shards(folder, count, index="model.safetensors.index.json", encoding="utf-8"):
    places = {f"t{k}": f"é{k}.safetensors" for k in range(count)}
    for k, (name, shard) in enumerate(places.items()):
        safetensors.numpy.save_file({name: np.float32([k])}, folder / shard)
    (folder / index).write_text(json.dumps({"weight_map": places}, ensure_ascii=False), encoding)


def values(path):
    return {name: x.item() for name, x in nbt.load(path).items()}


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_of_a_split_gguf_gives_the_whole_model(tmp_path, small_first_shard):
    shards = write_gguf_shards(tmp_path, 5, 2, small_first_shard=small_first_shard)
    assert len(shards) == 3 + small_first_shard
    for shard in shards:
        assert values(shard) == {f"t{k}": k for k in range(5)}
    with pytest.raises(SystemExit, match="1"):
        main(["convert", str(shards[0]), str(shards[1]), "--to", "npz"])


def test_a_gguf_shard_that_is_wrong_missing_or_renamed_is_named(tmp_path):
    first, second, third = write_gguf_shards(tmp_path, 5, 2)
    third.replace(second)
    with pytest.raises(ValueError, match=rf"{second.name}.*not that of shard 2"):
        nbt.load(first)
    second.unlink()
    with pytest.raises(ValueError, match=f"{second.name}' is missing"):
        nbt.load(first)
    with pytest.raises(ValueError, match="one of 3 shards"):
        nbt.load(first.rename(tmp_path / "model.gguf"))


@pytest.mark.parametrize("name", ["model.safetensors", "MODEL.SAFETENSORS"])
def test_a_directory_from_macos_or_in_capitals(tmp_path, name):
    nbt.save(tmp_path / name, {"a": nbt.ones(1)})
    for twin in (name, "model.safetensors.index.json"):
        (tmp_path / f"._{twin}").write_bytes(b"\0\5\x16\7")
    assert values(tmp_path) == {"a": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_an_index_in_any_encoding_of_json(tmp_path, encoding):
    write_shards(tmp_path, 2, index := "MODEL.SAFETENSORS.INDEX.JSON", encoding)
    assert values(tmp_path) == values(tmp_path / index) == {"t0": 0, "t1": 1}


@pytest.mark.skipif(sys.platform == "win32", reason="needs limits on descriptors")
def test_more_shards_than_descriptors(tmp_path):
    write_shards(tmp_path, 100)
    paths = [str(tmp_path), str(write_gguf_shards(tmp_path, 100, 1)[0])]
    code = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        models = [nbt.load(path, mmap=mmap) for path in {paths} for mmap in (False, True)]
        print([sum(x.item() for x in model.values()) for model in models])
    """
    assert run_python(code) == str([4950.0] * 4)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_shard_that_is_replaced_after_its_header_is_read(tmp_path, mmap):
    write_shards(tmp_path, 2)
    with _formats.opened(tmp_path, mmap) as contents:
        nbt.save(tmp_path / "é1.safetensors", {"t1": nbt.ones(1)})
        with pytest.raises(ValueError, match="changed while it was being read"):
            contents.tree["t1"].read()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_file_is_unmapped_with_its_last_view(tmp_path):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(tmp_path) in maps.read()

    write_shards(tmp_path, 1)
    view = nbt.load(tmp_path, mmap=True)["t0"].numpy()[:1]
    gc.collect()
    assert is_mapped() and view == 0
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True
    del view
    gc.collect()
    assert not is_mapped()
