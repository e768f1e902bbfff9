"""The 64-bit HighwayHash, with which Riegeli, the container of ArrayRecord, checks its chunks."""

import numpy as np
from numpy.typing import NDArray

from grainmix.compiled import kernel

_U = np.uint64
_KEY = np.frombuffer(b"Riegeli/records\n" * 2, "<u8").copy()
_MUL0 = np.array(
    [0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3], _U
)
_MUL1 = np.array(
    [0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377], _U
)
_LOW, _HALF = _U(0xFFFFFFFF), _U(32)


@kernel
def highway_hash(data: NDArray[np.uint8]) -> np.uint64:
    state = np.empty((4, 4), np.uint64)
    v0, v1, mul0, mul1 = state[0], state[1], state[2], state[3]
    for i in range(4):
        mul0[i], mul1[i] = _MUL0[i], _MUL1[i]
        v0[i], v1[i] = _MUL0[i] ^ _KEY[i], _MUL1[i] ^ _swapped(_KEY[i])
    packet = np.zeros(32, np.uint8)
    lanes, rest = packet.view(np.uint64), len(data) % 32
    whole = len(data) - rest
    for at in range(0, whole, 32):
        for i in range(32):
            packet[i] = data[at + i]
        _update(state, lanes)
    if rest:
        count, fours = _U(rest), rest - rest % 4
        for i in range(4):
            v0[i] += (count << _HALF) + count
            v1[i] = _rotated(v1[i] & _LOW, count) | _rotated(v1[i] >> _HALF, count) << _HALF
        packet[:] = 0
        packet[:fours] = data[whole : whole + fours]
        if rest >= 16:
            packet[28:] = data[-4:]
        elif rest > fours:
            packet[16], packet[17] = data[whole + fours], data[whole + fours + (rest - fours) // 2]
            packet[18] = data[-1]
        _update(state, lanes)
    for _ in range(4):
        for i in range(4):
            lanes[i] = _swapped(v0[i ^ 2])
        _update(state, lanes)
    return _U(v0[0] + v1[0] + mul0[0] + mul1[0])


@kernel
def _update(state: NDArray[np.uint64], lanes: NDArray[np.uint64]) -> None:
    """The rows of `state` are the algorithm's v0, v1, mul0 and mul1."""
    for i in range(4):
        state[1, i] += state[2, i] + lanes[i]
        state[2, i] ^= (state[1, i] & _LOW) * (state[0, i] >> _HALF)
        state[0, i] += state[3, i]
        state[3, i] ^= (state[0, i] & _LOW) * (state[1, i] >> _HALF)
    for row in range(2):
        for i in range(0, 4, 2):
            a, b = state[1 - row, i], state[1 - row, i + 1]
            state[row, i] += (
                (_byte(a, 3) | _byte(b, 4)) >> _U(24)
                | (_byte(a, 5) | _byte(b, 6)) >> _U(16)
                | _byte(a, 2)
                | _byte(a, 1) << _HALF
                | _byte(b, 7) >> _U(8)
                | a << _U(56)
            )
            state[row, i + 1] += (
                (_byte(b, 3) | _byte(a, 4)) >> _U(24)
                | _byte(b, 2)
                | _byte(b, 5) >> _U(16)
                | _byte(b, 1) << _U(24)
                | _byte(a, 6) >> _U(8)
                | _byte(b, 0) << _U(48)
                | _byte(a, 7)
            )


@kernel
def _byte(word: np.uint64, number: int) -> np.uint64:
    return word & _U(0xFF) << _U(8 * number)


@kernel
def _swapped(word: np.uint64) -> np.uint64:
    return word >> _HALF | word << _HALF


@kernel
def _rotated(half: np.uint64, count: np.uint64) -> np.uint64:
    return (half << count | half >> (_HALF - count)) & _LOW
