"""Preference pairs, one to a row, in the six arrays of MaxText's DPO."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from grainmix.engine.lane import Rows
from grainmix.engine.loads import Load
from grainmix.errors import GrainmixError, quote
from grainmix.formats.records import Fault, Ids, Pair, Skip
from grainmix.hosts.placement import Hosts
from grainmix.loader.collators.rows import check_one_kind
from grainmix.recipe.mixture import Mixture
from grainmix.state.model import ENDLESS
from grainmix.state.settings import Settings
from grainmix.text.pairs import PARTS


@dataclass(frozen=True)
class PairCollator:
    """Pads the prompt on the left and the answers on the right. A mask is 1 at each real token."""

    hosts: Hosts
    provenance: bool
    seq_len: int
    max_prompt_length: int | None
    """None if the prompt may take any part of `seq_len`."""
    pad_id: int

    def check(self, mixture: Mixture) -> None:
        check_one_kind(mixture, has_pairs=True)
        if any(entry.seq_len for entry in mixture.schedule):
            raise GrainmixError(
                'the schedule sets "seq_len", which preference pairs cannot follow. Resume with '
                "another seq_len instead."
            )

    def measure(self, load: Load) -> None:
        """A pair whose answers would be equal once they are cut gets size 0, and is dropped."""
        for slot, (piece, pair) in enumerate(zip(load.pieces, load.values, strict=True)):
            if isinstance(pair, Pair):
                prompt, chosen, rejected = self._fitted(pair)
                size = len(prompt) + len(chosen) + len(rejected)
                is_cut = size < len(pair)
                piece["stop"] = piece["length"] = len(pair)
                piece["size"] = 0 if is_cut and np.array_equal(chosen, rejected) else size
                piece["unbroken"] = ENDLESS * is_cut
                load.nbytes += pair.nbytes
            elif pair is None or not len(pair):  # its transform left it out
                piece["skip"] = Skip.DROPPED
            else:
                cause = "its transform returned Tokens. Return a Pair, or the record's fields."
                load.faults.setdefault(
                    slot, Fault(f"source {quote(load.source.name)}: {cause}", False)
                )

    def collate(self, lanes: list[Rows], settings: Settings) -> dict[str, Any]:
        each = len(lanes[0].numbers)
        answer = self.seq_len - (self.max_prompt_length or 0)
        arrays, widths = {}, (self.max_prompt_length or self.seq_len, answer, answer)
        for part, width in zip(PARTS, widths, strict=True):
            arrays[f"{part}_ids"] = np.full((len(lanes) * each, width), self.pad_id, np.int32)
            arrays[f"{part}_mask"] = np.zeros((len(lanes) * each, width), np.int32)
        source_ids = np.full((len(lanes) * each, 1), -1, np.int32)
        for first, rows in zip(range(0, len(source_ids), each), lanes, strict=True):
            for row, feed, load, slot in rows.pieces[["row", "feed", "load", "slot"]].tolist():
                source_ids[first + row] = rows.source_ids[feed]
                pair = self._fitted(rows.loads[load].values[slot])
                for part, ids in zip(PARTS, pair, strict=True):
                    start = widths[0] - len(ids) if part == "prompt" else 0
                    place = (first + row, slice(start, start + len(ids)))
                    arrays[f"{part}_ids"][place], arrays[f"{part}_mask"][place] = ids, 1
        arrays |= {"source_ids": source_ids} if self.provenance else {}
        return self.hosts.own_part(arrays, [rows.numbers for rows in lanes], settings.lanes)

    def _fitted(self, pair: Pair) -> tuple[Ids, Ids, Ids]:
        """A long answer keeps its start. In MaxText's layout, a long prompt keeps its end."""
        prompt = pair.prompt[-(self.max_prompt_length or len(pair.prompt)) :]
        most = max(0, self.seq_len - (self.max_prompt_length or len(prompt)))
        return prompt, pair.chosen[:most], pair.rejected[:most]


def pair_in(arrays: Mapping[str, Any], row: int) -> Ids:
    """The tokens in one row of a batch of pairs, end to end."""
    return np.concatenate([arrays[f"{p}_ids"][row][arrays[f"{p}_mask"][row] > 0] for p in PARTS])
