"""Every path in a mixture is resolved by one rule, and a network mount is told from a disk."""

import io
import json
import os

import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.storage import listing
from tests.text.texts import jsonl

FILES = {
    "data": ("a.jsonl", jsonl([{"id": n, "text": [n]} for n in range(4)])),
    "exclusions": ("out.txt", b"2\n"),
}


def read(root):
    source = {"path": "a.jsonl", "exclude": {"records": "out.txt", "key": "id"}, "max_epochs": 1}
    (root / "configs/mix.json").write_text(json.dumps({"sources": {"a": source}}))
    return sorted(record.value["id"] for record in grainmix.mix(root / "configs/mix.json"))


@pytest.mark.parametrize("kind", FILES)
def test_a_relative_path_is_found_beside_the_mixture_or_here_and_not_in_both(
    tmp_path, monkeypatch, kind
):
    (tmp_path / "configs").mkdir()
    monkeypatch.chdir(tmp_path)
    for name, data in FILES.values():
        (tmp_path / "configs" / name).write_bytes(data)
    assert read(tmp_path) == [0, 1, 3]
    name, data = FILES[kind]
    beside = tmp_path / "configs" / name
    beside.rename(name)
    assert read(tmp_path) == [0, 1, 3]
    beside.symlink_to(tmp_path / name)
    assert read(tmp_path) == [0, 1, 3]
    beside.unlink()
    beside.write_bytes(data)
    with pytest.raises(
        GrainmixError, match=r"matches different files in .* Make the path absolute"
    ):
        read(tmp_path)


@pytest.mark.parametrize(("kind", "far"), [("fuse.gcsfuse", True), ("nfs4", True), ("xfs", False)])
def test_a_network_mount_is_recognised_even_if_it_was_mounted_late(
    tmp_path, monkeypatch, request, kind, far
):
    device, mounts = tmp_path.stat().st_dev, ""
    monkeypatch.setattr(listing, "open", lambda *_, **__: io.StringIO(mounts), raising=False)
    listing._is_network_device.cache_clear()
    request.addfinalizer(listing._is_network_device.cache_clear)
    assert not listing.is_on_network("/proc")
    mounts = f"36 25 {os.major(device)}:{os.minor(device)} / /nfs rw shared:1 - {kind} fuse rw\n"
    assert listing.is_on_network(str(tmp_path)) == far
