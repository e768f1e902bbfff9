"""Opens a stored run and counts what it delivers, for the test and for write.py."""

import json
from collections import Counter
from pathlib import Path

import grain
import numpy as np
import orbax.checkpoint as ocp

import grainmix

ARCHIVES = sorted(Path(__file__).parent.glob("release-*.tar.xz"))
ARCHIVE = Path(__file__).with_name("release-0.2.tar.xz")
PAIR_PARTS = ("prompt", "chosen", "rejected")


def dataset(mixture, kind="loader", **options):
    if kind == "loader":
        return grainmix.Loader(mixture, **{"global_batch_size": 4, "seq_len": 16, **options})
    records = grainmix.mix(mixture, **options)
    if kind == "budget":
        return records.batch_by_tokens(64, warmup_steps=8, warmup_tokens=48)
    if kind == "window":
        return grain.experimental.WindowShuffleIterDataset(records, window_size=10, seed=1)
    return records


def restored(name, iterator):
    """`iterator`, at the last checkpoint of the run `name`."""
    if (state := Path("runs", name, "state_dict.json")).exists():
        iterator.set_state(json.loads(json.loads(state.read_text())["grainmix_state"]))
        return iterator
    args = ocp.args.Composite(data=grainmix.MixtureRestore(iterator))
    options = ocp.CheckpointManagerOptions(read_only=True)
    with ocp.CheckpointManager(Path("runs", name).resolve(), options=options) as manager:
        return manager.restore(manager.latest_step(), args=args)["data"]


def delivered(elements):
    """How often each token comes in batches, records or lists of records, whatever their order."""
    return Counter(token for element in elements for token in _tokens(element))


def cut_before(elements):
    """The tokens before which a record was cut. A last token comes only as that cut's target."""
    rows = [e for e in elements if isinstance(e, dict) and "inputs" in e]
    ends = [e["targets"][np.diff(e["inputs_segmentation"], append=0) != 0] for e in rows]
    return Counter(str(token) for tokens in ends for token in tokens.tolist())


def _tokens(element):
    """A packed token is named with its target if that carries loss. A pair is named whole."""
    if isinstance(element, list):
        return [token for record in element for token in _tokens(record)]
    if not isinstance(element, dict):
        ids = getattr(element.value, "ids", element.value)
        return [str(token) for token in np.asarray(ids).tolist()]
    if "prompt_ids" in element:
        parts = [(element[f"{part}_ids"], element[f"{part}_mask"] > 0) for part in PAIR_PARTS]
        rows = np.flatnonzero(element["chosen_mask"].any(axis=1))
        return [str([ids[row][real[row]].tolist() for ids, real in parts]) for row in rows]
    real = element["inputs_segmentation"] > 0
    columns = (element[key][real].tolist() for key in ("inputs", "targets", "targets_segmentation"))
    return [
        f"{token}>{to}" if loss else str(token) for token, to, loss in zip(*columns, strict=True)
    ]
