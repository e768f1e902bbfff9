"""A large record costs a few times its size in memory, and reads as a small one does."""

import hashlib
import subprocess
import sys

import numpy as np
import pytest

from grainmix.formats import example
from grainmix.formats.hashing import content_hash
from tests.support import write_array_record

PEAK = """
import re, sys, grainmix
def mb(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1e3
def first(path): next(iter(grainmix.Loader(path, global_batch_size=8, seq_len=4096, prefetch=0)))
first(sys.argv[1])
open("/proc/self/clear_refs", "w").write("5")
before = mb("VmRSS")
first(sys.argv[2])
print(mb("VmHWM") - before)
"""


@pytest.mark.parametrize("odd", [[], [-1], [1 << 40]])
def test_a_large_example_parses_to_what_was_encoded(odd):
    ids = np.array([*np.random.default_rng(0).integers(0, 1 << 27, 400_000), *odd])
    raw = example.encode_example({"ids": ids, "none": [], "title": "a"})
    parsed = example.parse(raw)
    assert len(raw) > 1 << 20
    assert example.field_names(raw) == list(parsed) == ["ids", "none", "title"]
    assert (parsed["title"], parsed["none"].tolist(), parsed["ids"].dtype) == (b"a", [], np.int64)
    assert np.array_equal(parsed["ids"], ids)


def test_ids_hash_as_in_release_0_1():
    ids = np.arange(-5, 40_000)
    text = "".join(f"{len(str(k))}:{k}" for k in ids.tolist())
    expected = hashlib.sha256(text.encode()).hexdigest()[:16]
    assert content_hash([ids]) == content_hash([ids.tolist()]) == content_hash([*ids]) == expected


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_a_record_of_20_mb_peaks_at_under_8_times_its_size(tmp_path):
    small = write_array_record(tmp_path / "small.array_record", [{"text": [900] * 9}])
    large = write_array_record(tmp_path / "large.array_record", [{"text": np.full(10**7, 900)}])
    peak = subprocess.check_output([sys.executable, "-c", PEAK, small, large])
    assert float(peak) < 8 * 20
