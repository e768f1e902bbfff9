"""A source's files when some arrive, are lost, are excluded or are rewritten."""

import gzip
import json
import os
import re
import shutil
import threading
import time

import pytest

import grainmix
from grainmix import GrainmixError, load_mixture
from grainmix.sources.catalog import arrivals
from grainmix.sources.reader import Reader
from tests.formats import writers
from tests.formats.test_index import ALL, jsonl, opened, opens, shards, without_index  # noqa: F401
from tests.formats.writers import documents, put
from tests.support import plain, resumed, take


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(arrivals, "QUIET_SECONDS", 0)


def folder(tmp_path, numbers, writer=jsonl, **keys):
    return without_index(shards(tmp_path / "a", numbers, writer)) | keys


def saved_of(source):
    return {"a": opened(source).fingerprint}


def arrived(source, saved):
    with Reader() as reader:
        return arrivals.new_files(load_mixture({"a": source}), "a", saved["a"], reader)


def offered(error):
    """The keys that an error says to add."""
    return json.loads("{" + re.search(r"add this to the source: (.*)", str(error.value))[1] + "}")


@pytest.mark.parametrize("kind", ALL)
def test_a_new_file_is_offered_once_it_is_whole(tmp_path, kind):
    writer, keys = ALL[kind]
    saved = saved_of(source := folder(tmp_path, [1, 2], writer, new_files="adopt", **keys))
    assert arrived(source, saved) == []
    shards(tmp_path / "a", [0], writer)
    name = saved["a"].files[0].replace("001", "000")
    data = (tmp_path / "a" / name).read_bytes()
    for size in (0, len(data) // 2 | 1, len(data) - 3 - 8 * (kind == "arrow")):  # past its end mark
        put(tmp_path / "a" / name, data[:size])
        assert arrived(source, saved) == []
    put(tmp_path / "a" / name, data)
    assert arrived(source, saved) == [name]


def test_jsonl_waits_while_it_grows_and_needs_no_last_newline(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(arrivals, "QUIET_SECONDS", 0.3)
    saved = saved_of(source := folder(tmp_path, [1], path=f"{tmp_path}/a/*"))
    put(tmp_path / "a" / "old.jsonl.tmp", b'{"ids": [1]}\n')
    stop = threading.Event()

    def write():
        with open(tmp_path / "a" / "new.jsonl", "ab", buffering=0) as file:
            while not stop.wait(0.01):
                file.write(b'{"ids": [1]}\n')
            file.write(b'{"ids": [2]}')

    (writer := threading.Thread(target=write)).start()
    time.sleep(0.05)
    assert arrived(source, saved) == []
    assert "waits for a new file" in caplog.text
    stop.set()
    writer.join()
    assert arrived(source, saved) == ["new.jsonl"]


def test_adopted_files_follow_the_saved_ones_and_are_found_again(tmp_path, opens):  # noqa: F811
    source = folder(tmp_path, range(1, 41), path=f"{tmp_path}/*/*.jsonl", new_files="adopt")
    before = opened(source)
    shards(tmp_path / "a", [0], jsonl)
    shards(tmp_path / "b", [50], jsonl)
    saved = {"a": before.fingerprint}
    new = arrived(source, saved)
    assert new == ["part-000.jsonl", "../b/part-050.jsonl"]
    opens.clear()
    after = opened(source, saved=saved, opened={"a": before}, adopted={"a": new})
    assert len(opens) == 4  # the new files, and those with the first and the last record
    assert after.fingerprint.extends(before.fingerprint)
    assert after.paths[-2:] == (f"{tmp_path}/a/part-000.jsonl", f"{tmp_path}/b/part-050.jsonl")
    assert (after.fingerprint.size, after.warnings) == (before.fingerprint.size + 8, ())
    again = opened(source, saved={"a": after.fingerprint})
    assert (again.fingerprint, again.paths) == (after.fingerprint, after.paths)
    assert arrived(source, {"a": after.fingerprint}) == []


def test_a_source_of_many_compressed_files_is_known_as_such_on_a_resume(tmp_path):
    for number in range(40):
        put(tmp_path / f"{number}.jsonl.gz", gzip.compress(b'{"ids": [%d]}' % number))
    saved = saved_of(source := {"path": str(tmp_path)})
    assert not opened(source, saved=saved).random_access


@pytest.mark.parametrize("lost", [0, 2, 4])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_lost_file_gets_the_line_that_excludes_it(tmp_path, lost, as_list, opens):  # noqa: F811
    source = folder(tmp_path, range(5))
    paths = sorted(map(str, (tmp_path / "a").iterdir()))
    saved = saved_of(source := {"path": paths} if as_list else source)
    os.remove(paths[lost])
    with pytest.raises(GrainmixError, match=f"no longer matches part-00{lost}") as caught:
        opened(source, saved=saved)
    opens.clear()
    without = opened(source | offered(caught), saved=saved)
    assert (without.fingerprint, without.excluded_files) == (saved["a"], {lost})
    assert (without.warnings, f"part-00{lost}.jsonl" in opens) == ((), False)


def test_an_unreadable_file_gets_that_line_at_the_start_and_during_a_run(tmp_path):
    source = folder(tmp_path, range(4), writers.megatron)
    running = iter(grainmix.mix({"a": source}))
    next(running)
    os.remove(tmp_path / "a" / "part-002.bin")
    put(tmp_path / "a" / "part-002.bin", b"xx")
    with pytest.raises(GrainmixError, match="cut short") as caught:
        opened(source)
    without = opened(source | offered(caught))
    assert (len(without.paths), without.excluded_files, without.warnings) == (3, frozenset(), ())
    with pytest.raises(GrainmixError, match="part-002") as during:
        take(running, 1_000_000)
    assert offered(during) == offered(caught) == {"exclude": {"files": ["part-002.bin"]}}


def test_exclusions_take_patterns_and_say_when_they_match_nothing_or_all(tmp_path):
    source = folder(tmp_path, range(4))
    exclude = {"files": ["*[12].jsonl", "a/part-000.jsonl"]}
    with pytest.raises(GrainmixError, match=r"a/part-000\.jsonl"):
        opened(source | {"exclude": exclude})
    found = opened(source | {"exclude": exclude | {"shared": True}})
    assert found.fingerprint.files == ("part-000.jsonl", "part-003.jsonl")
    for saved in ({}, saved_of(source)):
        with pytest.raises(GrainmixError, match="leaves none of its files"):
            opened(source | {"exclude": {"files": ["*"]}}, saved=saved)


@pytest.mark.parametrize("files", [3, 40])
@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(
    ("writer", "more", "change"),
    [
        (jsonl, [], "other content"),
        (jsonl, [7], "other content"),
        (writers.megatron, [], "other content"),
        (writers.megatron, [7], "bytes when saved"),
    ],
)
def test_a_rewritten_file_with_the_same_count_is_refused(
    tmp_path, files, indexed, writer, more, change
):
    source = shards(tmp_path / "a", range(files), writer)
    before = iter(grainmix.mix({"a": without_index(source)}))
    next(before)
    writer(tmp_path / "a" / "part-001", [doc + more for doc in documents(4, 100, 6, 1)[::-1]])
    grainmix.index({"a": source})
    after = grainmix.mix({"a": source if indexed else without_index(source)})
    with pytest.raises(GrainmixError, match=f"part-001.*{change}.*restart.*exclude"):
        take(resumed(after, before.get_state()), 4 * files)


def test_a_rewritten_file_under_a_new_name_starts_afresh_and_a_copy_goes_on(tmp_path):
    source = folder(tmp_path, range(3))
    before = iter(grainmix.mix({"a": source}))
    take(before, 5)
    state, following = before.get_state(), [record.index for record in take(before, 9)]
    shutil.copytree(tmp_path / "a", tmp_path / "copy", copy_function=shutil.copy)
    copied = grainmix.mix({"b": {"path": str(tmp_path / "copy")}})
    assert [record.index for record in take(resumed(copied, state), 9)] == following
    jsonl(tmp_path / "copy" / "part-001", documents(4, 100, 6, 1)[::-1])
    once = grainmix.mix({"b": {"path": str(tmp_path / "copy"), "max_epochs": 1}})
    unread = {*following[:7], 3, 4, 5, 6}
    assert sorted(record.index for record in resumed(once, state)) == sorted(unread)


class Opaque:
    pass


@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: {"image": value}])
def test_no_rename_is_inferred_between_lists_of_opaque_objects(wrap):
    old, new = ({"data": [wrap(Opaque()) for _ in range(10)], "max_epochs": 1} for _ in range(2))
    before = iter(grainmix.mix({"old": old}))
    take(before, 6)
    assert len(list(resumed(grainmix.mix({"new": new}), before.get_state()))) == 10
    assert len(list(resumed(grainmix.mix({"old": old}), before.get_state()))) == 4


def test_a_run_reads_each_record_once_through_an_adoption(tmp_path):
    source = folder(tmp_path, range(3), writers.megatron, new_files="adopt", max_epochs=1)
    before = iter(grainmix.mix({"a": source}))
    seen = take(before, 5)
    writers.megatron(tmp_path / "a" / "new", documents(6, 9000))
    middle = resumed(grainmix.mix({"a": source}), before.get_state())
    seen += take(middle, 5)
    seen += resumed(grainmix.mix({"a": source}), middle.get_state())
    assert sorted(plain([record.value for record in seen])) == sorted(writers.read(source["path"]))
