"""The token decoder gives what protobuf's own gives, or declines."""

import numpy as np
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from grainmix.formats.chunk import Chunk
from grainmix.formats.example import Example, encode_example, encode_raw, parse_tokens
from grainmix.formats.records import Fault
from grainmix.recipe.source import Source
from grainmix.text.decode import Decoder
from grainmix.text.reading import Reading
from tests.formats.test_array_record import EDGES, example, nested, varint
from tests.fuzz.tools import EXAMPLES, mutated

DECODER = Decoder(Source(path="x"), "array_record", Reading(whole=False), "text")
SMALL = st.lists(st.integers(0, 2**28 - 1) | st.integers(0, 300), min_size=1, max_size=80)
IDS = st.lists(st.sampled_from(EDGES) | st.integers(-(2**63), 2**63 - 1), max_size=6) | SMALL


def decode(raws):
    return DECODER.decode([Chunk.of_values(raws)])[0].records()


def feature(*lists):
    kinds = b"".join(nested(3, ints) for ints in lists)
    return nested(1, nested(1, nested(1, b"text") + nested(2, kinds)))


PACKED = SMALL.map(lambda ids: nested(1, b"".join(map(varint, ids))))
RECORDS = st.one_of(
    st.builds(example, IDS, st.booleans()),
    mutated(st.builds(example, SMALL, st.just(True))),
    mutated(PACKED).map(feature),
    st.builds(lambda a, b: feature(a + b), PACKED, PACKED),
    st.builds(lambda a, b: feature(a) + feature(b), PACKED, PACKED),
    st.builds(lambda ids: encode_example({"id": [1], "text": ids, "url": "u"}), SMALL),
    st.binary(max_size=12).filter(lambda raw: not raw.startswith(b"\0gm")),
)


def by_protobuf(raw):
    """The record's ids, or None if it holds no list of token ids."""
    try:
        features = Example.FromString(raw).features.feature
    except DecodeError:
        return None
    if "text" not in features or features["text"].WhichOneof("kind") not in ("int64_list", None):
        return None
    ids = list(features["text"].int64_list.value)
    return ids if all(0 <= token < 2**31 for token in ids) else None


@settings(max_examples=4 * EXAMPLES)
@given(st.lists(PACKED.map(feature), max_size=2), st.lists(RECORDS, min_size=1, max_size=2))
def test_any_bytes_decode_as_protobuf_decodes_them(sound, odd):
    raws = [*sound[:1], *odd, *sound[1:]]
    for raw, ids in zip(raws, decode(raws), strict=True):
        found = None if isinstance(ids, Fault) else ids.tolist()
        assert found == by_protobuf(raw) or (found, by_protobuf(raw)) == ([], None)


def test_a_feature_that_holds_its_list_twice_is_merged():
    raw = feature(nested(1, b"\1"), nested(1, b"\2"))
    assert decode([raw])[0].tolist() == by_protobuf(raw) == [1, 2]


@settings(max_examples=EXAMPLES)
@given(st.lists(SMALL, min_size=1, max_size=5))
def test_the_fast_path_takes_every_real_vocabulary(records):
    decoded = parse_tokens([example(ids, True) for ids in records], "text").records()
    assert [ids.tolist() for ids in decoded] == records


@settings(max_examples=EXAMPLES)
@given(st.lists(st.lists(st.sampled_from([*EDGES, 65_535, 65_536]), max_size=4), min_size=1))
def test_raw_records_of_either_width_come_back(records):
    raws = [encode_raw(np.array(ids, np.int32)) for ids in records]
    *decoded, cut = decode([*raws, raws[0] + b"\1"])
    found = [None if isinstance(ids, Fault) else ids.tolist() for ids in decoded]
    assert found == [None if min(ids, default=0) < 0 else ids for ids in records]
    assert isinstance(cut, Fault)
