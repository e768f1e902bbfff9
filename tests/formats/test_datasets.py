"""Datasets in memory, in place of a path."""

import grain
import pytest

import grainmix
from tests.support import plain, tokens_of


def once(data, **keys):
    return {"a": {"data": data, "max_epochs": 1, "shuffle": False, **keys}}


@pytest.mark.parametrize("keys", [{}, {"transform": list}])
def test_what_grains_filter_removes_is_dropped_and_counted(keys):
    odd = grain.MapDataset.source([[k] for k in range(6)]).filter(lambda ids: ids[0] % 2)
    records = iter(grainmix.mix(once(odd, **keys), length=len))
    assert [record.value for record in records] == [[1], [3], [5]]
    assert records.stats()["a"]["dropped_records"] == 3
    assert [record.value for record in grainmix.blend(once(odd, **keys))] == [[1], [3], [5]]
    loader = grainmix.Loader(once(odd, **keys), global_batch_size=1, seq_len=4)
    assert tokens_of(loader).tolist() == [1, 3, 5]


def test_grains_own_source_gives_stored_bytes_or_the_field_that_is_named(corpus):
    corpus.add("a", [2, 3])
    source = grain.sources.ArrayRecordDataSource(str(corpus.folder / "a/part-0000.array_record"))
    assert [record.value for record in grainmix.mix(once(source))] == [source[0], source[1]]
    values = [record.value for record in grainmix.mix(once(source, field="text"))]
    assert plain(values) == plain(corpus.records["a"])


def test_what_an_index_cannot_read_is_refused():
    class Columns:
        def __len__(self):
            return 2

        def __getitem__(self, name):
            return {"text": ["a", "b"]}[name]

    with pytest.raises(grainmix.GrainmixError, match=r'"a": data\[0\] raised KeyError'):
        next(iter(grainmix.mix(once(Columns()))))


def test_ids_of_a_prompt_and_a_completion_need_no_tokenizer():
    pairs = once([{"q": [1, 2], "a": [3]}] * 4, prompt="q", completion="a")
    batch = next(iter(grainmix.mix(pairs).batch_by_tokens(3, count="loss")))
    assert plain([record.value for record in batch]) == [[[1, 2, 3], [False, False, True], []]] * 3
