"""Block order keeps every promise, and a lane reads few blocks."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from tests.support import (
    assert_resumes,
    on_hosts,
    plain,
    resumed,
    take,
    tokens_of,
    write_array_record,
)

BLOCK, LENGTH = 20, 4


def write(folder, name, first, blocks):
    """Record `k` has the tokens from `4 * k` on, and each row group is a block."""
    ids = np.arange(first * LENGTH, (first + blocks * BLOCK) * LENGTH).reshape(-1, LENGTH)
    pq.write_table(pa.table({"ids": ids.tolist()}), folder / name, row_group_size=BLOCK)


@pytest.fixture
def web(tmp_path):
    for number in range(4):
        write(tmp_path, f"{number}.parquet", number * 30 * BLOCK, 30)
    return {"path": str(tmp_path / "*.parquet"), "shuffle": "blocks", "weight": 1}


def loader(web, epochs=None, **options):
    mixture = {"sources": {"web": web}, **({"max_epochs": epochs} if epochs else {})}
    return grainmix.Loader(mixture, **{"global_batch_size": 12, "seq_len": 16, **options})


def blocks_of(batches):
    return set((tokens_of(batches) // (BLOCK * LENGTH)).tolist())


def test_a_resume_from_any_step_is_exact(web):
    assert_resumes(loader(web, lanes=3), 5)


def test_batches_are_the_same_on_any_number_of_hosts(web):
    def host(index, agree):
        return take(iter(loader(web, lanes=6, host_index=index, host_count=3, agree=agree)), 9)

    whole = take(iter(loader(web, lanes=6)), 9)
    joined = [
        np.concatenate([b["inputs"] for b in step]) for step in zip(*on_hosts(3, host), strict=True)
    ]
    assert plain(joined) == plain([batch["inputs"] for batch in whole])


def test_a_batch_draws_on_about_as_many_blocks_as_it_has_rows(web):
    counts = [
        len(blocks_of([batch])) for batch in take(iter(loader(web, lanes=3, packing="concat")), 30)
    ]
    assert 10 <= np.mean(counts) <= 16


def test_each_pass_has_a_new_order(web):
    first, second = tokens_of(loader(web, 2, packing="concat")).reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(120 * BLOCK * LENGTH))
    assert np.mean(first == second) < 0.05


def test_lanes_read_each_block_about_once_through_re_deals_and_lose_nothing(web):
    state, delivered, fetched = None, [], 0
    for lanes, steps in (4, 15), (6, 15), (3, None):
        dataset = loader(web, 1, lanes=lanes, packing="concat")
        with resumed(dataset, state) if state else iter(dataset) as batches:
            made, state = take(batches, steps), batches.get_state()
        delivered += made
        for rows in np.split(np.arange(12), lanes):
            fetched += len(
                blocks_of([{key: array[rows] for key, array in b.items()} for b in made])
            )
    assert sorted(tokens_of(delivered)) == list(range(120 * BLOCK * LENGTH))
    assert fetched < 1.4 * 120


def test_a_switch_to_block_order_waits_for_the_next_pass(web):
    full = {**web, "shuffle": True}
    unchanged = tokens_of(loader(full, 1, packing="concat"))
    batches = iter(loader(full, 2, packing="concat"))
    early = take(batches, 10)
    report = batches.update({"sources": {"web": web}, "max_epochs": 2})
    late = list(batches)
    assert "block order from pass 2" in str(report)
    first, second = tokens_of(early + late).reshape(2, -1)
    assert first.tolist() == unchanged.tolist()
    assert sorted(second) == sorted(first)
    assert len(blocks_of(late[-3:])) < 30 < len(blocks_of(early[:3]))


def test_a_switch_is_the_same_by_update_and_by_resume_on_several_hosts(web):
    def host(index, agree):
        place = {"lanes": 4, "host_index": index, "host_count": 2, "agree": agree}
        batches = iter(loader({**web, "shuffle": True}, **place))
        take(batches, 45)
        again = resumed(loader(web, **place), batches.get_state())
        batches.update({"web": web})
        return plain(take(batches, 15)), plain(take(again, 15))

    for updated, restored in on_hosts(2, host):
        assert updated == restored


def test_hosts_that_cannot_hear_each_other_need_all_lanes_to_switch(web):
    def host(index, source):
        return loader(source, host_index=index, host_count=2)

    hosts = [iter(host(k, {**web, "shuffle": True})) for k in range(2)]
    states = [take(batches, 3) and batches.get_state() for batches in hosts]
    with pytest.raises(grainmix.GrainmixError, match=r'source "web" .*Pass agree='):
        resumed(host(0, web), states[0])
    assert "block order" in str(resumed(host(0, web), grainmix.merge_states(states)).report)


def test_the_mixture_sets_the_default_and_a_source_overrides_it(web):
    def is_in_blocks(top, **own):
        source = {"path": web["path"], **own}
        mixture = {"sources": {"web": source}, "shuffle": top}
        state = iter(grainmix.Loader(mixture, global_batch_size=2, seq_len=4)).get_state()
        return "blocks" in state["run"]["sources"]["web"]

    assert is_in_blocks("blocks")
    assert not is_in_blocks("blocks", shuffle=True)
    assert not is_in_blocks(True)


def test_files_without_random_access_default_to_block_order(tmp_path):
    for number in range(40):
        lines = (json.dumps({"ids": [number]}) for _ in range(50))
        (tmp_path / f"{number:02}.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    dataset = grainmix.Loader(
        {"web": str(tmp_path)}, global_batch_size=2, seq_len=20, packing="concat"
    )
    assert len(set(tokens_of(take(iter(dataset), 2)))) <= 3


def test_a_costly_full_shuffle_is_said_once_with_the_line_to_add(tmp_path, monkeypatch, caplog):
    for k in range(4):
        write_array_record(tmp_path / f"{k}.array_record", [{"ids": [k + 1] * 8}] * 50)
    web = {"path": str(tmp_path), "shuffle": "blocks", "weight": 1}
    monkeypatch.setattr("grainmix.sources.catalog.checks.open_file_limit", lambda: 3)
    default = {"path": web["path"], "weight": 1}
    batches = iter(loader(default))
    next(batches)
    batches.update({"web": {**default, "weight": 2}})
    next(iter(loader({**default, "shuffle": True})))
    next(iter(loader(web)))
    assert caplog.text.count('only 3 of 4 files can stay open. Add "shuffle": "blocks"') == 1
