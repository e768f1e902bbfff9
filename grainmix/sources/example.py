"""The two encodings of an ArrayRecord record: `tf.train.Example`, and raw tokens.

A raw record is `b"\\0gm"`, a byte that gives the width of an id (2 or 4), then the ids in
little-endian order. No `Example` begins with a zero byte.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from grainmix.sources.records import BadRecord, Ids

RAW_TYPES: dict[bytes, np.dtype[Any]] = {b"\0gm\2": np.dtype("<u2"), b"\0gm\4": np.dtype("<i4")}
_HEADER = 4
_REST = -1  # in the varints that lead up to the ids: the count of all bytes after this one
_PACKED_LIST = (0x0A, _REST)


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
    if raw[:_HEADER] in RAW_TYPES:
        if tokens := _decode_raw([raw]):
            return tokens[0]
        raise BadRecord("its raw tokens are cut short. Convert the data again.")
    try:
        features = Example.FromString(raw).features.feature
    except (message.DecodeError, UnicodeDecodeError):
        raise BadRecord(
            "it is not a tf.train.Example. Write the data with `grainmix convert`."
        ) from None
    return {name: _value(features[name]) for name in sorted(features)}


def _value(feature: Any) -> Any:
    match feature.WhichOneof("kind"):
        case "bytes_list":
            values = list(feature.bytes_list.value)
            return values[0] if len(values) == 1 else values
        case "float_list":
            return np.array(feature.float_list.value, np.float32)
        case _:
            return np.array(feature.int64_list.value, np.int64)


def decode_tokens(raws: Sequence[bytes], field: str) -> list[Ids] | None:
    """Many records' tokens at once, or None if any of them needs `parse`.

    It takes raw records, and packed lists of ids below 2**28, which is every real vocabulary.
    """
    if raws[0][:_HEADER] in RAW_TYPES:
        return _decode_raw(raws)
    parse_one = _OpaqueExample.FromString
    try:
        features = parse_one(raws[0]).features.feature
        if field not in features or not features[field].int64_list:
            return None
        # A record with only this feature is all varints, and protobuf need not see it.
        name = field.encode()
        alone = (0x0A, _REST, 0x0A, _REST, 0x0A, len(name), *name, 0x12, _REST, 0x1A, _REST)
        if len(features) == 1 and (decoded := _decode_packed(raws, alone + _PACKED_LIST)):
            return decoded
        examples = list(map(parse_one, raws))
    except (message.DecodeError, UnicodeDecodeError):
        return None
    if sum([example.ByteSize() for example in examples]) != sum(map(len, raws)):
        return None  # a list came in parts, which protobuf would join
    lists = [example.features.feature[field].int64_list for example in examples]
    return _decode_packed(lists, _PACKED_LIST)


def _decode_raw(raws: Sequence[bytes]) -> list[Ids] | None:
    header, sizes = raws[0][:_HEADER], np.array(list(map(len, raws)))
    dtype = RAW_TYPES[header]
    if sizes.min() < _HEADER or (sizes % dtype.itemsize).any():
        return None
    data, stops = b"".join(raws), sizes.cumsum()
    headers = np.ndarray(len(data) - _HEADER + 1, "<u4", data, 0, (1,))[stops - sizes]
    if (headers != headers[0]).any():
        return None
    ids = np.frombuffer(data, dtype).astype(np.int32)
    bounds = np.array([stops - sizes + _HEADER, stops]) // dtype.itemsize
    return [ids[start:stop] for start, stop in zip(*bounds.tolist(), strict=True)]


def _decode_packed(messages: Sequence[bytes], lead: tuple[int, ...]) -> list[Ids] | None:
    """The ids of messages that are all varints: those of `lead`, then the ids."""
    data = np.frombuffer(b"".join([b"\0", *messages, b"\0\0\0"]), np.uint8)
    (starts,) = (data[:-3] < 0x80).nonzero()  # of each varint in data[1:], then the end
    # Load four bytes at each start, clear those past the varint's last, close the 1-bit gaps.
    ids = np.ndarray(len(data) - 4, "<u4", data, 1, (1,)).take(starts[:-1], mode="wrap")
    last_byte = ~ids
    last_byte &= 0x80808080
    if not len(ids) or not last_byte.min():
        return None
    last_byte ^= last_byte - 1
    ids &= last_byte
    ids &= 0x7F7F7F7F
    ids -= (ids & 0x7F007F00) >> 1
    ids -= (ids >> 16) * 0xC000

    edges = np.array([0, *accumulate(map(len, messages))])
    bounds = starts.searchsorted(edges)
    firsts = bounds[:-1] + len(lead)
    if starts[-1] != edges[-1] or (starts[bounds] != edges).any() or (firsts > bounds[1:]).any():
        return None
    places = bounds[:-1, None] + np.arange(len(lead))
    found, after = ids[places], starts[places + 1]
    as_given = (found == lead) & (after - starts[places] == 1)
    if not np.where(np.equal(lead, _REST), found == edges[1:, None] - after, as_given).all():
        return None
    signed = ids.view(np.int32)
    return [signed[a:b] for a, b in zip(firsts.tolist(), bounds[1:].tolist(), strict=True)]
