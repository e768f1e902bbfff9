import subprocess
import sys

import pytest

from tests.faults import lives
from tests.support import lengths, take


@pytest.mark.slow
def test_fifty_kills_leave_the_batches_of_the_unbroken_run(corpus):
    for seed, name in enumerate("abc"):
        corpus.add(name, lengths(60, seed=seed), files=2)
    schedule = [{"step": 10, "weights": {"a": 0, "c": 2}, "ramp": 20}]
    corpus.write({"a": 3, "b": 1, "c": 0}, unit="tokens", schedule=schedule)
    command = [sys.executable, lives.__file__, corpus.folder, "50"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    told = [line.split() for line in result.stdout.splitlines()]
    seen = [(int(words[1]), words[2]) for words in told if words[0] == "batch"]
    unbroken = take(lives.open_batches(corpus.folder), max(seen)[0] + 1)
    assert set(seen) == set(enumerate(map(lives.digest, unbroken)))
    resumes = [int(words[1]) for words in told if words[0] == "resumed"]
    assert resumes == sorted(resumes)
    assert len(set(resumes)) >= 10
    assert told.count(["born"]) == 50
    assert told.count(["torn"]) >= 5
