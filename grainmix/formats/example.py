"""The two encodings of an ArrayRecord record: `tf.train.Example`, and raw tokens.

A raw record is `b"\\0gm"`, a byte that gives the width of an id (2 or 4), then the ids in
little-endian order. No `Example` begins with a zero byte.
"""

from collections.abc import Mapping, Sequence, Set
from itertools import accumulate
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from grainmix.compiled import helper, kernel
from grainmix.formats.chunk import Chunk
from grainmix.formats.records import BadRecord, Ids

RAW_TYPES: dict[bytes, np.dtype[Any]] = {b"\0gm\2": np.dtype("<u2"), b"\0gm\4": np.dtype("<i4")}
_HEADER = 4
_LARGE_BYTES = 1 << 20
_REST = -1  # in the varints that lead up to the ids: the count of all bytes after this one
_PACKED_LIST = (0x0A, _REST)

TYPES = "grainmix.types"
"""A feature that is no field of its record. See `formats/typed_example.py`."""


def _example_class(opaque_ints: bool) -> Any:
    """`tf.train.Example` without TensorFlow. With `opaque_ints`, int lists stay as bytes."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    repeated: dict[str, Any] = {"label": kinds.LABEL_REPEATED}
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    lists = {"bytes": kinds.TYPE_BYTES, "float": kinds.TYPE_FLOAT, "int64": kinds.TYPE_INT64}
    for number, (name, kind) in enumerate(lists.items(), 1):
        holder = file.message_type.add(name=f"{name.title()}List")
        holder.field.add(name="value", number=1, type=kind, **repeated)
        field = feature.field.add(name=f"{name}_list", number=number, oneof_index=0)
        if opaque_ints and name == "int64":
            field.type = kinds.TYPE_BYTES
        else:
            field.type_name = holder.name
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=kinds.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name="Feature")
    features.field.add(name="feature", number=1, type_name="Features.FeatureEntry", **repeated)
    file.message_type.add(name="Example").field.add(name="features", number=1, type_name="Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


Example = _example_class(opaque_ints=False)
_OpaqueExample = _example_class(opaque_ints=True)


def encode_example(fields: Mapping[str, Any]) -> bytes:
    """A `tf.train.Example` of fields that each hold text, bytes or ints."""
    example = Example()
    for name, value in fields.items():
        feature = example.features.feature[name]
        if isinstance(value, str | bytes):
            feature.bytes_list.value.append(value.encode() if isinstance(value, str) else value)
        else:
            feature.int64_list.value.extend(np.asarray(value).tolist())
    return bytes(example.SerializeToString(deterministic=True))


def encode_raw(ids: Ids) -> bytes:
    """A raw record, as narrow as its ids allow."""
    narrow = not len(ids) or (ids.min() >= 0 and ids.max() < 1 << 16)
    header = b"\0gm\2" if narrow else b"\0gm\4"
    return header + ids.astype(RAW_TYPES[header]).tobytes()


def parse(raw: bytes) -> Ids | dict[str, Any]:
    """A raw record's ids, or an `Example`'s features: arrays, and bytes or lists of bytes."""
    record = parse_all(raw)
    if isinstance(record, dict):
        record.pop(TYPES, None)
    return record  # type: ignore[no-any-return]


def parse_all(raw: bytes) -> Any:
    """`parse`, with the feature `TYPES` too."""
    if raw[:_HEADER] in RAW_TYPES:
        if chunk := _parse_raw([raw]):
            return chunk.ids[chunk.starts[0] :].astype(np.int32)
        raise BadRecord("its raw tokens are cut short. Convert the data again.")
    try:
        if len(raw) > _LARGE_BYTES and (
            example := _OpaqueExample.FromString(raw)
        ).ByteSize() == len(raw):
            features = example.features.feature
            return {name: _large_value(features[name]) for name in sorted(features)}
        features = Example.FromString(raw).features.feature
    except (message.DecodeError, UnicodeDecodeError):
        raise BadRecord(
            "it is not a tf.train.Example. Write the data with `grainmix convert`."
        ) from None
    return {name: _value(features[name]) for name in sorted(features)}


def field_names(raw: bytes) -> list[str]:
    """The keys that `parse` would give, without decoding any ids. A raw record has none."""
    try:
        return sorted(set(_OpaqueExample.FromString(raw).features.feature) - {TYPES})
    except (message.DecodeError, UnicodeDecodeError):
        return []


def _large_value(feature: Any) -> Any:
    """`_value` for a feature whose ints are still bytes. Protobuf would take 20 bytes for each."""
    if chunk := _parse_varints([feature.int64_list], _PACKED_LIST):
        return chunk.ids[: chunk.stops[0]].astype(np.int64)
    return _value(Example().features.feature[""].FromString(feature.SerializeToString()))


def _value(feature: Any) -> Any:
    match feature.WhichOneof("kind"):
        case "bytes_list":
            values = list(feature.bytes_list.value)
            return values[0] if len(values) == 1 else values
        case "float_list":
            return np.array(feature.float_list.value, np.float32)
        case _:
            return np.array(feature.int64_list.value, np.int64)


def parse_tokens(raws: Sequence[Any], field: str, unless: Set[str] = frozenset()) -> Chunk | None:
    """The tokens of many records at once, or None if any of them needs `parse`.

    It takes raw records, and packed lists of ids below 2**28, which is every real vocabulary. A
    record with one of the features `unless`, such as a loss mask, needs `parse`.
    """
    if set(map(type, raws)) != {bytes}:
        return None
    if raws[0][:_HEADER] in RAW_TYPES:
        return _parse_raw(raws)
    # A record with only this feature is all varints, and protobuf need not see it.
    name = field.encode()
    alone = (0x0A, _REST, 0x0A, _REST, 0x0A, len(name), *name, 0x12, _REST, 0x1A, _REST)
    if chunk := _parse_varints(raws, alone + _PACKED_LIST):
        return chunk
    try:
        examples = list(map(_OpaqueExample.FromString, raws))
    except (message.DecodeError, UnicodeDecodeError):
        return None
    if sum([example.ByteSize() for example in examples]) != sum(map(len, raws)):
        return None  # a list came in parts, which protobuf would join
    features = [example.features.feature for example in examples]
    if not all(map(unless.isdisjoint, features)):
        return None
    return _parse_varints([feature[field].int64_list for feature in features], _PACKED_LIST)


def _parse_raw(raws: Sequence[bytes]) -> Chunk | None:
    header, sizes = raws[0][:_HEADER], np.array(list(map(len, raws)))
    dtype = RAW_TYPES[header]
    if (sizes % dtype.itemsize).any() or {raw[:_HEADER] for raw in raws} != {header}:
        return None
    stops = sizes.cumsum()
    starts, ids = stops - sizes + _HEADER, np.frombuffer(b"".join(raws), dtype)
    return Chunk(starts // dtype.itemsize, stops // dtype.itemsize, ids)


def _parse_varints(messages: Sequence[bytes], lead: tuple[int, ...]) -> Chunk | None:
    """The ids of messages that are all varints: first those of `lead`, then the ids."""
    data = np.frombuffer(b"".join(messages), np.uint8)
    edges = np.fromiter(accumulate(map(len, messages), initial=0), np.int64, len(messages) + 1)
    ids = np.empty(np.count_nonzero(data < 0x80), np.uint32)
    if not _decode(data, edges, np.array(lead), ids):
        return None
    return Chunk(edges[:-1], edges[1:], ids[: edges[-1]].view(np.int32))


@kernel
def _decode(data: Any, edges: Any, lead: Any, ids: Any) -> bool:
    """Fills `ids`, and turns `edges` from places in `data` into places in `ids`."""
    at = count = 0
    for number in range(1, len(edges)):
        end = edges[number]
        if at == end or data[end - 1] >= 0x80:  # so no varint runs past the message's end
            return False
        for expected in lead:
            value = shift = 0
            while at < end and data[at] >= 0x80 and shift < 28 and expected == _REST:
                value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
            if at == end or data[at] >= 0x80:
                return False
            value, at = value | data[at] << shift, at + 1
            if value != (end - at if expected == _REST else expected):
                return False
        found = _last_four_bytes(data[at:end], ids[count:])
        if _close_gaps(ids[count : count + found]) != end - at:  # an id has five bytes or more
            return False
        at, count = end, count + found
        edges[number] = count
    return True


@helper
def _last_four_bytes(data: Any, out: Any) -> int:
    """Stores the four bytes that end at each varint's last byte, and returns their number.

    Ids have two or three bytes at random, so this avoids a branch that would be mispredicted.
    """
    word: Any = np.uint64(0)
    count: Any = np.uint64(0)
    for at in range(len(data)):
        byte = data[np.uint64(at)]
        word = word >> np.uint64(8) | np.uint64(byte) << np.uint64(24)
        out[count] = word
        count += np.uint64(byte < 0x80)
    return int(count)


@helper
def _close_gaps(words: Any) -> int:
    """Turns each word into the varint that ends it, and returns how many bytes those had."""
    u32, total = np.uint32, np.uint32(0)
    for k in range(len(words)):
        word = words[k]
        bits = (
            (word & 0x7F) | (word >> 1 & 0x3F80) | (word >> 2 & 0x1FC000) | (word >> 3 & 0xFE00000)
        )
        more = u32(word & 0x800000 != 0) + u32(word & 0x808000 == 0x808000)
        more += u32(word & 0x808080 == 0x808080)
        words[k] = u32(bits) >> u32(21 - 7 * more)
        total = u32(total + more)
    return int(total) + len(words)
