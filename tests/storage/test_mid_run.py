"""What happens to files, datasets and worker processes while a run reads them."""

import os
import signal
import time

import psutil
import pytest

import grainmix
from grainmix import GrainmixError
from tests.text.texts import one_pass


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
