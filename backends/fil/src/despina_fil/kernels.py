"""The loops that numba compiles. They share one file because its cache notices changes only in a function's own."""

import numpy as np
from numba.extending import register_jitable

from despina.backend import Array
from despina_fil.layout import HIGHEST, LOWEST, Trees

# Trees that are walked in step. Their loads do not depend on each other, so the processor overlaps them.
LANES = 16
# Rows that pass through a group of trees while it is in the cache.
BLOCK = 64


@register_jitable
def _fill_keys(trees: Trees, row: Array, keys: Array) -> None:
    bits = row.view(np.int32)
    for slot in range(trees.numeric_slots):
        signed = bits[trees.columns[slot]]
        size = signed & HIGHEST
        keys[slot] = trees.missing[slot] if size > 0x7F800000 else (-size if signed < 0 else size)
    for slot in range(trees.numeric_slots, len(trees.columns)):
        value = row[trees.columns[slot]]
        keys[slot] = trees.missing[slot] if np.isnan(value) else -1
        if 0 <= value < 2.0**32:
            place = np.searchsorted(trees.categories, np.int64(value))
            if place < len(trees.categories) and trees.categories[place] == np.int64(value):
                keys[slot] = place


@register_jitable
def _in_set(sets: Array, start: int, key: int) -> bool:
    if not LOWEST < key < HIGHEST:
        return key == HIGHEST
    return bool(0 <= key < 32 * np.int64(sets[start]) and sets[start + 1 + (key >> 5)] >> (key & 31) & 1)


def add_margins(trees: Trees, rows: Array, margins: Array) -> None:
    """Write each row's base score plus its leaves. The order of addition does not depend on the batch."""
    nodes, values, outputs, sets, numeric_slots = (
        trees.nodes,
        trees.values,
        trees.outputs,
        trees.sets,
        trees.numeric_slots,
    )
    all_numeric = numeric_slots == len(trees.columns)
    keys = np.empty((min(BLOCK, len(rows)), len(trees.columns)), np.int32)
    # Indices are unsigned, or numba would test each one for a negative value.
    at = np.empty(LANES, np.uint32)
    for top in range(0, len(rows), BLOCK):
        count = min(BLOCK, len(rows) - top)
        for row in range(count):
            _fill_keys(trees, rows[top + row], keys[row])
            for output in range(len(trees.base)):
                margins[top + row, output] = trees.base[output]
        for first in range(0, len(trees.roots), LANES):
            lanes = min(LANES, len(trees.roots) - first)
            depth = trees.depths[first : first + lanes].max()
            for row in range(count):
                for lane in range(LANES):
                    at[lane] = trees.roots[first + min(lane, lanes - 1)]
                for _ in range(depth):
                    moved = np.uint32(0)
                    if all_numeric:
                        for lane in range(LANES):
                            node = at[lane]
                            at[lane] = nodes[node, 2] + (keys[row, np.uint32(nodes[node, 0])] > nodes[node, 1])
                            moved |= at[lane] ^ node
                    else:
                        for lane in range(LANES):
                            node = at[lane]
                            slot, bound = np.uint32(nodes[node, 0]), nodes[node, 1]
                            key = keys[row, slot]
                            at[lane] = nodes[node, 2] + (
                                key > bound if slot < numeric_slots else _in_set(sets, bound, key)
                            )
                            moved |= at[lane] ^ node
                    if not moved:
                        break
                if margins.shape[1] == 1:
                    total = 0.0
                    for lane in range(lanes):
                        total += values[at[lane], 0]
                    margins[top + row, 0] += total
                else:
                    for lane in range(lanes):
                        for item in range(values.shape[1]):
                            margins[top + row, outputs[first + lane, item]] += values[at[lane], item]


def fill_ranks(thresholds: Array, starts: Array, rows: Array, ranks: Array) -> None:
    """Write small whole numbers that compare as FP64 values do: odd on a threshold, and even between two."""
    for column in range(rows.shape[1]):
        first, end = starts[column], starts[column + 1]
        for row in range(len(rows)):
            value = rows[row, column]
            if first == end or np.isnan(value):
                # A column with no thresholds may hold categories, whose fractions do not count.
                ranks[row, column] = np.floor(value)
                continue
            low, count = first, end - first
            while count > 1:
                half = count // 2
                low += half * (thresholds[low + half] <= value)
                count -= half
            ranks[row, column] = 2 * (low - first) + (value >= thresholds[low]) + (value > thresholds[low])


# TreeSHAP: algorithm 2 of Lundberg, Erion and Lee, "Consistent Individualized Feature Attribution for Tree Ensembles".
# A path has a row for each feature met so far: the feature, the share of the data that comes this way when it is
# unknown, whether this row does, and the weight of subsets of that many features.
FEATURE, ZERO, ONE, WEIGHT = range(4)


@register_jitable
def _extend(path: Array, length: int) -> None:
    """Take in row `length`, whose feature and shares are set."""
    zero, one = path[length, ZERO], path[length, ONE]
    path[length, WEIGHT] = 1.0 if length == 0 else 0.0
    for size in range(length - 1, -1, -1):
        path[size + 1, WEIGHT] += one * path[size, WEIGHT] * (size + 1) / (length + 1)
        path[size, WEIGHT] *= zero * (length - size) / (length + 1)


@register_jitable
def _unwind(path: Array, last: int, index: int, remove: bool) -> float:
    """The sum of the weights that the path would have without row `index`."""
    zero, one = path[index, ZERO], path[index, ONE]
    carried = path[last, WEIGHT]
    total = 0.0
    for size in range(last - 1, -1, -1):
        if one:
            weight = carried * (last + 1) / (size + 1)
            carried = path[size, WEIGHT] - weight * zero * (last - size) / (last + 1)
        else:
            weight = path[size, WEIGHT] * (last + 1) / (zero * (last - size))
        total += weight
        if remove:
            path[size, WEIGHT] = weight
    if remove:
        for later in range(index, last):
            for field in range(WEIGHT):
                path[later, field] = path[later + 1, field]
    return total


def add_contributions(trees: Trees, shares: Array, rows: Array, contributions: Array) -> None:
    """Add each feature's Shapley value to `contributions[row, output, feature]`.

    `shares` has the part of its parent's data that reached each node.
    """
    nodes = trees.nodes
    deepest = trees.depths.max() + 2
    keys = np.empty(len(trees.columns), np.int32)
    # Each level of the walk keeps its path, for its second child to start from.
    paths = np.zeros((deepest, deepest, 4))
    for row in range(len(rows)):
        _fill_keys(trees, rows[row], keys)
        for tree in range(len(trees.roots)):
            # Numba cannot cache a recursive function.
            stack = [(np.int64(trees.roots[tree]), 1, 0, -1.0, 1.0, 1.0)]
            while stack:
                node, level, last, feature, zero, one = stack.pop()
                path = paths[level]
                for earlier in range(last):
                    for field in range(4):
                        path[earlier, field] = paths[level - 1, earlier, field]
                path[last, FEATURE], path[last, ZERO], path[last, ONE] = feature, zero, one
                _extend(path, last)
                slot, bound, left = nodes[node, 0], nodes[node, 1], np.int64(nodes[node, 2])
                if left == node:
                    for index in range(1, last + 1):
                        scale = _unwind(path, last, index, False) * (path[index, ONE] - path[index, ZERO])
                        for item in range(trees.values.shape[1]):
                            output = trees.outputs[tree, item]
                            contributions[row, output, int(path[index, FEATURE])] += scale * trees.values[node, item]
                    continue
                feature, zero, one = float(trees.columns[slot]), 1.0, 1.0
                for index in range(1, last + 1):
                    if path[index, FEATURE] == feature:
                        zero, one = path[index, ZERO], path[index, ONE]
                        _unwind(path, last, index, True)
                        last -= 1
                        break
                right = keys[slot] > bound if slot < trees.numeric_slots else _in_set(trees.sets, bound, keys[slot])
                for child in (left, left + 1):
                    taken = one if child == left + right else 0.0
                    if taken or zero * shares[child]:
                        stack.append((child, level + 1, last + 1, feature, zero * shares[child], taken))
