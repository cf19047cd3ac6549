"""The checkpoint reader finds every tensor's bytes, or names the file and what is wrong with it."""

from __future__ import annotations

import contextlib
import json
import os
import random
import tracemalloc
import zipfile

import pytest
import torch
from safetensors.torch import save_file

import noria
from bad_files import DAMAGE, INDEX, split, write
from noria.checkpoint import read_checkpoint
from noria.checkpoint.files import MAX_NESTING, MAX_RANK, MAX_TENSORS
from support import assert_same


def sample():
    values = torch.arange(24.0).reshape(4, 6)
    return {
        "a.weight": values,
        "b.half": values.to(torch.bfloat16),
        "c.fp8": values.to(torch.float8_e4m3fn),
        "d.flags": values[0, :3] > 0,
        "e.scalar": torch.tensor(7),
        "f.empty": torch.empty(0, 3),
        'g."é\\[{': values.to(torch.int16),
    }


def assert_holds(checkpoint, tensors):
    stored = read_checkpoint(checkpoint)
    assert_same({name: stored.pop(name).read() for name in tensors}, tensors)
    assert not stored


def refusal(checkpoint):
    with pytest.raises(noria.SourceError) as caught:
        read_checkpoint(checkpoint)
    assert str(caught.value).isprintable()
    return str(caught.value)


def shard(folder):
    tensors = sample()
    weight_map = {name: f"part {n % 2}.safetensors" for n, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({k: v for k, v in tensors.items() if weight_map[k] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}, indent=2))
    return weight_map


@pytest.fixture
def file(tmp_path):
    save_file(sample(), tmp_path / "model.safetensors", metadata={"format": "pt"})
    return tmp_path / "model.safetensors"


def test_a_file_and_its_folder_give_every_tensor(file):
    assert_holds(file, sample())
    assert_holds(file.parent, sample())


@pytest.mark.parametrize("padding", range(4))
def test_data_may_start_at_any_offset(file, padding):
    header, data = split(file)
    assert_holds(write(file, json.dumps(header).encode() + b" " * padding, data), sample())


def test_four_bit_tensors_are_counted_in_pairs(tmp_path):
    packed = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    save_file({"w": packed}, tmp_path / "w.safetensors")
    stored = read_checkpoint(tmp_path)["w"]
    assert (stored.shape, stored.dtype, stored.nbytes) == ((2, 3), packed.dtype, 6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_reads_the_same_as_windows_saves_it(tmp_path, encoding):
    shard(tmp_path)
    text = (tmp_path / INDEX).read_text().replace("  ", "\t")
    (tmp_path / INDEX).write_text(text, encoding=encoding, newline="\r\n")
    assert_holds(tmp_path, sample())
    assert_holds(tmp_path / INDEX, sample())


@pytest.mark.parametrize("how", DAMAGE)
def test_a_broken_file_is_named_with_the_cause(file, how):
    damage, cause = DAMAGE[how]
    damage(file)
    message = refusal(file.parent)
    assert message.startswith(f"{file}: ")
    assert cause in message


def entry(**changes):
    return {"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4], **changes}}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (entry(dtype="F33"), "dtype 'F33'"),
        (entry(dtype=["F32"]), "has dtype"),
        (entry(shape=[2]), "needs 8 bytes"),
        (entry(shape=[-1]), "not a list of sizes"),
        (entry(shape=[True]), "not a list of sizes"),
        (entry(shape=[1] * (MAX_RANK + 1)), f"the limit is {MAX_RANK}"),
        (entry(shape=[0, 2**62, 2**62], data_offsets=[0, 0]), "too large"),
        (entry(data_offsets=[4, 0]), "out of order"),
        ({"w": 3}, "has no dtype"),
        ({**entry(), "__metadata__": {"epoch": 3}}, "not a valid safetensors file"),
        (b'{"w": {}, "w": {}}', "'w' twice"),
        (b'{"w": ', "not valid JSON"),
        (b'{"\xff": 1}', "not UTF-8"),
        (b'{"w":' + b"[" * 100_000, f"the limit is {MAX_NESTING} levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_header_is_refused(file, header, cause):
    assert cause in refusal(write(file, header, bytes(4)))


def test_a_flood_of_entries_is_refused_before_it_is_parsed(file):
    header = b'{"w":[' + b"[]," * (4 * MAX_TENSORS) + b"[]]}"
    write(file, header)
    tracemalloc.start()
    try:
        assert f"the limit is {MAX_TENSORS:,} tensors" in refusal(file)
        assert tracemalloc.get_traced_memory()[1] < 5 * len(header)  # parsing would take 20 times
    finally:
        tracemalloc.stop()


def test_a_tensor_name_cannot_drive_the_terminal(file):
    write(file, {"\x1b]0;owned\x07\n" + "x" * 10_000: {"dtype": "?"}})
    message = refusal(file)
    assert r"\x1b]0;owned\x07\n" in message
    assert len(message) < 1000


@pytest.mark.parametrize("name", ["../model.safetensors", "x/../../model.safetensors", None])
def test_an_index_cannot_name_a_file_outside_its_folder(file, name):
    inner = file.parent / "inner"
    (inner / "x").mkdir(parents=True)
    (inner / INDEX).write_text(json.dumps({"weight_map": {"a.weight": name or str(file)}}))
    assert "outside its folder" in refusal(inner)


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ("[]", "not a JSON object"),
        ("{}", "weight_map"),
        ('{"weight_map": {"a": 1}}', "no file name for tensor 'a'"),
        ('{"weight_map": {"a": "\\ud800"}}', "is missing"),
        ('{"weight_map": {"a": "part 0.safetensors"},}', "not valid JSON"),
        ('{"weight_map": {"a": "part 0.safetensors"}}', "lacks tensor 'a'"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, index, cause):
    shard(tmp_path)
    (tmp_path / INDEX).write_text(index)
    assert cause in refusal(tmp_path)


def test_a_folder_must_hold_one_checkpoint(tmp_path):
    assert "holds no" in refusal(tmp_path)
    shard(tmp_path)
    (tmp_path / INDEX).unlink()
    assert "several checkpoints" in refusal(tmp_path)
    (tmp_path / "part 0.safetensors").rename(tmp_path / "model-00001-of-00002.safetensors")
    assert "shards but not their index" in refusal(tmp_path)


def test_a_pipe_is_refused_without_waiting_for_a_writer(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    assert "not a regular file" in refusal(tmp_path)


def strided():
    values = torch.arange(35.0).reshape(5, 7)
    return {**sample(), "base": values, "turned": values.t(), "corner": values[2:, 1:3]}


def rezip(path, compression):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name in reversed(entries):
            archive.writestr(name, entries[name])


def test_a_pickle_keeps_strides_and_sharing(tmp_path):
    torch.save(strided(), tmp_path / "pytorch_model.bin")
    assert_holds(tmp_path, strided())
    stored = read_checkpoint(tmp_path)
    assert stored["turned"].offset == stored["base"].offset
    assert stored["corner"].mapped().stride() == (7, 1)
    assert_same(stored["corner"].mapped(), strided()["corner"])


def test_a_pickle_that_another_tool_rezipped_gives_the_right_values(tmp_path):
    torch.save({"epoch": 3, "state_dict": strided()}, tmp_path / "last.ckpt")
    rezip(tmp_path / "last.ckpt", zipfile.ZIP_STORED)
    assert_holds(tmp_path, strided())
    rezip(tmp_path / "last.ckpt", zipfile.ZIP_DEFLATED)
    assert "is compressed" in refusal(tmp_path)


def test_a_pickle_never_runs_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": Payload()}, tmp_path / "model.pt")
    assert "could run code" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_pickles_that_cannot_be_read_in_place_are_refused(tmp_path):
    path = tmp_path / "model.pt"
    torch.save(sample(), path, _use_new_zipfile_serialization=False)
    assert "before 1.6" in refusal(path)
    torch.save(torch.ones(3), path)
    assert "state dict" in refusal(path)
    torch.save({"w": torch.ones(3, device="meta")}, path)
    assert "'w' is not a plain tensor with data" in refusal(path)
    torch.save(sample(), path)
    path.write_bytes(path.read_bytes()[:1000])
    assert "cut short" in refusal(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [save_file, torch.save])
def test_random_damage_gives_a_refusal_or_tensors_inside_the_file(tmp_path, save):
    path = tmp_path / "model.weights"
    save(sample(), path)
    original, rng = path.read_bytes(), random.Random(0)
    for _ in range(400):
        damaged = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(damaged))] = rng.choice([0, 255, 57, rng.randrange(256)])
        path.write_bytes(damaged)
        with contextlib.suppress(noria.SourceError):
            for stored in read_checkpoint(path).values():
                assert not stored.nbytes or 0 < stored.offset <= len(damaged) - stored.nbytes
