"""The pool of threads."""

import subprocess
import sys

FORKING = """
import os, signal, time
import grainmix

class Slow:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0.002)
        return index

records = grainmix.blend({"a": {"data": Slow()}})
expected = records.read(range(20))
if os.fork() == 0:
    signal.alarm(10)
    os._exit(records[0] != expected[0])
assert os.wait()[1] == 0
"""


def test_a_blend_that_has_read_on_threads_reads_in_a_forked_worker():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=120)


HELD_AT_A_FORK = """
import os, signal
from grainmix.storage.threads import ModuleLock

with (lock := ModuleLock()):
    if os.fork() == 0:
        signal.alarm(10)
        with lock:
            os._exit(0)
assert os.wait()[1] == 0
"""


def test_a_lock_that_was_held_at_a_fork_is_free_in_the_worker():
    subprocess.run([sys.executable, "-c", HELD_AT_A_FORK], check=True, timeout=120)
