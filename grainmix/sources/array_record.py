"""ArrayRecord files."""

import re
import threading
from collections.abc import Sequence

from array_record.python.array_record_module import ArrayRecordReader

from grainmix.errors import printable
from grainmix.sources import example
from grainmix.sources.shard import Corrupt, Unreadable

_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"

# ArrayRecord raises RuntimeError for everything, so only its words tell what will last.
_DAMAGED = re.compile(r"corrupt|truncated|at least 64KB|invalid|riegeli/records", re.IGNORECASE)
_ABSENT = re.compile(
    r"no such (file|object)|not.?found|is a directory|permission.denied|forbidden", re.IGNORECASE
)


class ArrayRecordShard:
    parse = staticmethod(example.parse)

    def __init__(self, path: str) -> None:
        self._reader = ArrayRecordReader(path, _RANDOM_ACCESS, file_reader_buffer_size=4096)
        self._lock = threading.Lock()
        if not self._reader.ok():
            try:
                self._reader.close()  # the only way to hear the cause
            except RuntimeError as error:
                raise _classified(error, opening=True) from error
        self.count: int = self._reader.num_records()
        group = re.search(r"group_size:(\d+)", self._reader.writer_options_string() or "")
        self.warning: str | None = None
        if group and group[1] != "1":
            self.warning = (
                f"was written with group_size:{group[1]}, so each read decodes that many "
                "records. Write it with group_size:1, as `grainmix convert` does."
            )

    def read(self, indices: Sequence[int], patient: bool) -> list[bytes]:
        # One record a call: a list goes through ArrayRecord's own threads, at twice the cost.
        reader = self._reader
        try:
            if patient:
                return [reader.read([index])[0] for index in indices]
            # This form keeps the GIL. Winning it back from a busy thread takes 5 ms a time.
            records = []
            with self._lock:
                for index in indices:
                    reader.seek(index)
                    records.append(reader.read())
            return records
        except (RuntimeError, IndexError) as error:
            raise _classified(error, opening=False) from error

    def where(self, index: int) -> str:
        return f"record {index:,}"


def _classified(error: Exception, opening: bool) -> Exception:
    """`Unreadable` for a fault that will last, else `OSError`, which is tried again."""
    cause = printable(error)
    if _ABSENT.search(cause):
        return Unreadable(f"cannot be opened ({cause}). Check the path and its permissions.")
    if not (_DAMAGED.search(cause) or isinstance(error, IndexError)):
        return OSError(cause)
    if opening:
        return Unreadable(
            f"is empty, cut short or not an ArrayRecord file ({cause}). Copy it again, set the "
            'source\'s "format", or narrow the pattern to leave it out.'
        )
    return Corrupt(f"it is corrupt ({cause}). Restore the file from a sound copy.")
