"""A mask or labels beside a token file decide which of its tokens carry loss."""

import os

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from tests.formats import writers
from tests.formats.writers import BARE, EOS, documents, put
from tests.storage.servers import serving

DOCS = documents(20)
IDS = writers.flat(DOCS, "int64")
HAS_LOSS = IDS % 3 > 0
LABELS = np.where(HAS_LOSS, IDS, -100)
TARGETS = sorted(n for doc in DOCS for n in doc[1:] if n % 3)


def targets(path, **keys):
    source = {"path": path if isinstance(path, list) else str(path), "max_epochs": 1, **keys}
    batches = grainmix.Loader({"a": source}, global_batch_size=2, seq_len=128)
    return sorted(n for b in batches for n in b["targets"][b["targets_segmentation"] > 0].tolist())


def refusal(path, **keys):
    with pytest.raises(GrainmixError) as caught:
        targets(path, **keys)
    return str(caught.value)


def open_instruct(folder, part=0, listed=True):
    put(folder / f"labels_mask_part_{part:04}.npy", HAS_LOSS.tobytes())
    return writers.olmo(folder / f"token_ids_part_{part:04}", DOCS, "uint32", listed)


@pytest.mark.parametrize("pattern", ["", "*", "*.npy", "token_ids_part_*.npy"])
@pytest.mark.parametrize("keys", [{}, {"dtype": "uint32", "separator": EOS}])
def test_olmos_mask_decides_the_targets(tmp_path, pattern, keys):
    open_instruct(tmp_path, listed=not keys)
    assert targets(tmp_path / pattern, **keys) == TARGETS


@pytest.mark.parametrize("with_header", [False, True])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("label_mask", HAS_LOSS),
        ("loss_mask", HAS_LOSS.astype("int8")),
        ("labels", LABELS),
        ("labels", LABELS.astype("int32")),
    ],
)
def test_masks_and_labels_are_found_beside_input_ids(tmp_path, name, values, with_header):
    for stem, array in (("input_ids", IDS.astype("uint16")), (name, values)):
        (np.save if with_header else lambda path, a: a.tofile(path))(
            tmp_path / f"{stem}.npy", array
        )
    np.save(tmp_path / "attention_mask.npy", np.ones_like(IDS))
    assert targets(tmp_path, **BARE) == TARGETS


@pytest.mark.parametrize("dtype", ["int64", "float32", "bool"])
def test_the_padding_of_rows_carries_no_loss_and_classes_are_no_labels(tmp_path, dtype):
    rows = np.array([[11, 12, 13, 0], [21, 22, 0, 0]])
    np.save(tmp_path / "input_ids.npy", rows)
    np.save(tmp_path / "attention_mask.npy", (rows > 0).astype(dtype))
    np.save(tmp_path / "labels.npy", [1, 0])
    assert targets(tmp_path) == [12, 13, 22]


@pytest.mark.parametrize(
    ("ids", "labels"),
    [("x_chat_document", "x_chat_label_document"), ("x_text_document", "x_label_document")],
)
def test_gpt_neoxs_labels_decide_the_targets(tmp_path, ids, labels):
    writers.megatron(tmp_path / ids, DOCS, "int32")
    writers.megatron(tmp_path / labels, np.split(LABELS, writers.ends_of(DOCS)[:-1]), "int32")
    assert targets(tmp_path / ids) == targets(tmp_path) == TARGETS


def test_a_mask_is_found_beside_bare_ids(tmp_path):
    writers.bare(tmp_path / "sft", DOCS)
    put(tmp_path / "sft_mask.bin", HAS_LOSS.tobytes())
    assert targets(tmp_path, **BARE) == TARGETS


def test_signed_ids_have_a_mask_only_if_it_is_listed_too():
    with serving() as site:
        signed = [f"/{name}.bin?X-Amz-Signature={k}" for k, name in enumerate(["x", "x_mask"])]
        site.files = dict(
            zip(signed, [IDS.astype("u2").tobytes(), HAS_LOSS.tobytes()], strict=True)
        )
        site.refuse = lambda request: request.path not in signed and 403
        ids, mask = (site.url + path for path in signed)
        assert len(targets(ids, format="ids", **BARE)) == len(IDS) - len(DOCS)
        assert targets([ids, mask], format="ids", **BARE) == TARGETS


def test_a_tokenized_column_named_label_is_no_mask(tmp_path):
    writers.megatron(tmp_path / "x_text_document", DOCS, "int32")
    writers.megatron(tmp_path / "x_label_document", [[5, EOS]] * len(DOCS), "int32")
    assert targets(tmp_path / "x_text_document") == sorted(n for doc in DOCS for n in doc[1:])


def test_a_mask_that_is_cut_or_lost_is_refused(tmp_path):
    for part in (0, 1):
        open_instruct(tmp_path, part)
    os.truncate(mask := tmp_path / "labels_mask_part_0001.npy", 9)
    assert f"its loss mask {mask.name} has 9" in refusal(tmp_path)
    mask.unlink()
    assert f"lacks its loss mask {mask.name}" in refusal(tmp_path)


def test_shifted_labels_are_refused(tmp_path):
    np.save(tmp_path / "input_ids.npy", IDS)
    np.save(tmp_path / "labels.npy", np.roll(LABELS, -1))
    assert "may be shifted" in refusal(tmp_path, separator=EOS)
