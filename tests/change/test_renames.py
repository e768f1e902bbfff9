"""A source whose files have changed during the run continues under a new name."""

import pytest

import grainmix
from tests.change.shards import Shards, delivered, ids_of
from tests.support import on_hosts, resumed, take

TOP = {"new_files": "adopt", "max_epochs": 1}


@pytest.fixture
def data(tmp_path):
    return Shards(tmp_path)


def rename(data, keys, **options):
    return data.write({"z": {"path": f"a/*.{data.endings['a']}", **keys}}, **TOP | options)


@pytest.mark.parametrize("way", ["resume", "update"])
@pytest.mark.parametrize(("ending", "shuffle"), [("jsonl", True), ("parquet", "blocks")])
def test_a_renamed_source_repeats_nothing_after_files_came_and_went(data, ending, shuffle, way):
    lost, docs = data.add("a", 30, ending), data.add("a", 30)
    data.write({"a": {"shuffle": shuffle}}, **TOP)
    with iter(data.loader()) as batches:
        first = take(batches, 2)
        docs += data.add("a", 30, name="early")  # sorts before the saved files
        data.lose("a", lost[0].file)
        keys = {"shuffle": shuffle, "exclude": {"files": [lost[0].file]}}
        data.write({"a": keys}, **TOP), batches.update()
        before = delivered(first + take(batches, 2))
        rename(data, keys)
        after = resumed(data.loader(), batches.get_state()) if way == "resume" else batches
        report = after.update() if way == "update" else after.report
        assert "z added, inherits from a" in str(report)
        assert delivered(after) == sorted(set(ids_of(docs)) - set(before))


def test_files_that_arrive_with_the_rename_are_read(data):
    data.add("a", 60), data.write({"a": {}}, **TOP)

    def host(index, agree):
        options = {"host_index": index, "host_count": 2, "agree": agree, "watch": 1}
        with iter(data.loader(**options)) as batches:
            first = take(batches, 2)
            agree("")
            if index == 0:
                data.add("a", 20), rename(data, {})
            agree("")
            return delivered([*first, *batches])

    assert sorted(token for tokens in on_hosts(2, host) for token in tokens) == ids_of(data.docs)


@pytest.mark.parametrize("change", ["lost", "rewritten", "filter"])
def test_a_new_name_starts_only_other_data_afresh(data, change):
    old, docs = data.add("a", 20), data.add("a", 20)
    data.write({"a": {}}, **TOP)
    with iter(data.loader()) as batches:
        first = take(batches, 1)
        docs += data.add("a", 20, name="early")
        batches.update()
        before, state = delivered(first + take(batches, 1)), batches.get_state()
    if change == "filter":
        docs = [doc for doc in old + docs if doc.score >= 2]
    else:
        data.lose("a", old[0].file)
        docs += data.add("a", 20, name="part-000") if change == "rewritten" else []
    rename(data, {"filter": [["score", ">=", 2]] * (change == "filter")})
    with resumed(data.loader(), state) as batches:
        assert delivered(batches) == sorted(set(ids_of(docs)) - set(before))


def test_the_commands_follow_such_a_rename(data, cli, save):
    lost, docs = data.add("a", 30), data.add("a", 30)
    data.write({"a": {}}, **TOP)
    with iter(data.loader()) as batches:
        seen = take(batches, 2)
        docs += data.add("a", 30, name="early")
        keys = {"exclude": {"files": [lost[0].file]}}
        data.write({"a": keys}, **TOP), batches.update()
        seen += take(batches, 2)
        run, _ = save(batches), rename(data, keys)
        assert "z added, inherits from a" in cli("diff", run, data.file).stdout
        planned = cli.json("plan", data.file, "--from", run)["sources"]
        assert planned["z"]["epochs"] == pytest.approx(1)
        batches.update()
        seen += take(batches, 2)
        save(batches)
    pieces = grainmix.trace(run, range(6), ids=True, verify=True)["pieces"]
    assert sorted(token for piece in pieces for token in piece["ids"]) == delivered(seen)
