"""What happens to files, datasets and worker processes while a run reads them."""

import os
import shutil
import signal
import time

import psutil
import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.storage import datafile, files
from tests.support import take, tokens_of, write_array_record
from tests.text.texts import one_pass, write_jsonl

COUNT = 12_000
WRITERS = {
    "jsonl": write_jsonl,
    "array_record": lambda path, rows: write_array_record(path, rows, "group_size:1,uncompressed"),
}


@pytest.mark.parametrize("format", WRITERS)
def test_a_rewritten_file_is_refused_and_a_copy_is_accepted(tmp_path, monkeypatch, format):
    monkeypatch.setattr(files, "RETRY_SECONDS", (0, 0))
    monkeypatch.setitem(datafile.CHECK_SECONDS, True, 0)
    rows, path = [{"text": [20_000 + k]} for k in range(COUNT)], tmp_path / f"a.{format}"
    WRITERS[format](path, rows)
    shutil.copy(path, tmp_path / "copy")
    iterator = iter(grainmix.Loader(one_pass(path), global_batch_size=4, seq_len=8, prefetch=0))
    delivered = take(iterator, 1)

    WRITERS[format](tmp_path / "other", rows[::-1])
    assert (tmp_path / "other").stat().st_size == path.stat().st_size
    (tmp_path / "other").replace(path)
    for _ in range(2):
        with pytest.raises(GrainmixError, match=rf"a\.{format}.* was replaced during the run"):
            delivered.extend(iterator)

    (tmp_path / "copy").replace(path)
    assert sorted(tokens_of([*delivered, *iterator])) == list(range(20_000, 20_000 + COUNT))


def test_a_datasets_own_oserror_is_a_bad_record_and_is_not_retried(caplog):
    class Images:
        def __len__(self):
            return 50

        def __getitem__(self, index):
            if index == 17:
                raise OSError("image file is truncated")
            return [index]

    mixture = one_pass({"data": Images()})
    with pytest.raises(GrainmixError, match="record 17: the dataset raised OSError: image file"):
        list(grainmix.mix(mixture))
    kept = {record.index for record in grainmix.mix(mixture, on_bad_record="skip")}
    assert set(range(50)) - kept == {17}
    assert "Trying again" not in caplog.text


def test_workers_outlive_signals_that_are_sent_to_the_whole_job():
    def signalled(record):
        if record[0] % 100 == 50:
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
                os.kill(os.getpid(), number)
            time.sleep(0.01)
        return record

    parent, before = os.getpid(), set(psutil.Process().children())
    keys = {"data": [[k] for k in range(300)]}
    keys["transform"] = lambda record: record if os.getpid() == parent else signalled(record)
    with iter(grainmix.mix(one_pass(keys), workers=1)) as records:
        assert len(list(records)) == 300
        assert len(set(psutil.Process().children()) - before) == 1
