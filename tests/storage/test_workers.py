"""What a worker process logs reaches the job's own loggers."""

import logging
import os

import grainmix
from tests.support import take


def test_a_warning_that_each_worker_gives_reaches_the_jobs_logger_once(caplog, capfd):
    job, warned = os.getpid(), []

    def transform(record):
        if os.getpid() != job and not warned:
            warned.append(logging.getLogger("mine").warning("%d%% of this is odd", 5))
        return record

    source = {"data": [[1, 2, 3, 4]] * 5000, "transform": transform}
    loader = grainmix.Loader({"a": source}, global_batch_size=64, seq_len=4, workers=2)
    with iter(loader) as batches:
        take(batches, 30)
    here = [(r.name, r.levelname) for r in caplog.records if r.getMessage() == "5% of this is odd"]
    assert here == [("mine", "WARNING")]
    assert "is odd" not in capfd.readouterr().err
