"""The packed form of 4-bit weights, and how numpy reads it.

A row is padded to blocks of 128 columns, which are 16 words. Word 4q + j of a block holds the 8 columns from 32j + 8q
on, so that 16 bytes have a part of each 32 columns, as a matrix instruction's lane needs. A word's nibbles are its
columns 0, 2, 4, 6, 1, 3, 5, 7, so that one mask gives two neighbours. A group's word is its fp32 scale, with the zero
point in the 5 lowest bits. Those words are held as [rows / 16, groups, 16], so that a tile finds its own together.
"""

from typing import Any

import numpy as np

from ..arrays.view import Host

BLOCK = 128
SCALE_ROWS = 16
PER_CHANNEL = -1
IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
INTERLEAVED = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of each of a word's 8 values; AWQ's order too


def unpack_words(words: Host, nibbles: tuple[int, ...] = IN_ORDER) -> Host:
    """[rows, n] words to [rows, 8n] codes."""
    pairs = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, 4)
    codes = np.empty((*words.shape, 8), np.uint8)
    for value, nibble in enumerate(nibbles):
        codes[..., value] = pairs[..., nibble // 2] >> 4 * (nibble % 2) & 15
    return codes.reshape(*words.shape[:-1], 8 * words.shape[-1])


def swap_words(words: Host) -> Host:
    return words.reshape(*words.shape[:-1], words.shape[-1] // 16, 4, 4).swapaxes(-1, -2).reshape(words.shape)


def pack_groups(words: Host) -> Host:
    """From [rows, groups]."""
    padded = np.pad(words, ((0, -len(words) % SCALE_ROWS), (0, 0)))
    return padded.reshape(-1, SCALE_ROWS, words.shape[1]).swapaxes(1, 2)


def unpack_groups(groups: Host, rows: int) -> Host:
    *stack, tiles, count, _ = groups.shape
    return groups.swapaxes(-1, -2).reshape(*stack, tiles * SCALE_ROWS, count)[..., :rows, :]


def group_of(k: int, group_size: int) -> Host:
    return np.arange(k) // (max(k, 1) if group_size == PER_CHANNEL else group_size)


def dequantize(codes: Host, groups: Host, k: int, group_size: int, order: Host | None) -> Host:
    run = min(BLOCK, 1 << shift_of(group_size))  # columns that surely share a group
    count = -(-k // run)
    words = unpack_groups(groups, codes.shape[-2])[..., group_of(k, group_size)[::run], None]
    runs = unpack_words(swap_words(codes), INTERLEAVED)[..., : count * run].reshape(*codes.shape[:-1], count, run)
    values: Host = np.subtract(runs, words & 31, dtype=np.float32)
    values *= (words & ~31).view(np.float32)
    values = values.reshape(*codes.shape[:-1], count * run)[..., :k]
    return values if order is None else np.take_along_axis(values, np.argsort(order)[..., None, :], axis=-1)


def shift_of(group_size: int) -> int:
    """From a column to its group."""
    return 31 if group_size == PER_CHANNEL else group_size.bit_length() - 1


def packed_shapes(rows: Any, k: Any, group_size: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Of the codes and of the groups. The lengths may be traced."""
    count = (k + (1 << shift_of(group_size)) - 1) // (1 << shift_of(group_size))
    tiles = (rows + SCALE_ROWS - 1) // SCALE_ROWS
    return (rows, (k + BLOCK - 1) // BLOCK * 16), (tiles, count, SCALE_ROWS)
