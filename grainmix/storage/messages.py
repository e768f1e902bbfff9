"""Python values over a socket, with few calls and few copies.

Each call waits for the GIL beside a busy packer, and each copy of a chunk touches fresh pages.
"""

import pickle
import socket
import struct
from typing import Any

import cloudpickle
import numpy as np

_SIZES = struct.Struct("<QQ")
_LARGE = 1 << 16


def encode(value: Any) -> tuple[memoryview, bytes]:
    """The first large array of `value`, not copied, and a pickle of the rest."""
    apart: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if apart or buffer.raw().nbytes < _LARGE:
            return True
        apart.append(buffer.raw())
        return False

    rest = cloudpickle.dumps(value, protocol=5, buffer_callback=stays_inside)
    return apart[0] if apart else memoryview(b""), rest


def send(connection: socket.socket, message: tuple[memoryview, bytes]) -> None:
    array, rest = message
    connection.sendall(_SIZES.pack(len(array), len(rest)) + rest)
    if array:
        connection.sendall(array)


def receive(connection: socket.socket) -> Any:
    """Raises `EOFError` if the other end has gone."""
    array, rest = _SIZES.unpack(_exactly(connection, _SIZES.size))
    skip = -rest % 64  # so that the array is aligned
    data = _exactly(connection, rest + array, skip)
    return pickle.loads(data[:rest], buffers=[data[rest:]])


def _exactly(connection: socket.socket, size: int, skip: int = 0) -> memoryview:
    data, done = np.empty(skip + size, np.uint8).data[skip:], 0
    while done < size:
        if not (got := connection.recv_into(data[done:], 0, socket.MSG_WAITALL)):
            raise EOFError
        done += got
    return data
