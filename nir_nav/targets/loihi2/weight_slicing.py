"""Representing parallel connections of spikes with fewer exponents.

Each matrix is rounded with its own exponents, and between two blocks each exponent is one more
Lava process. Sums of spikes are exact, so any slicing of the same weights is the same network.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from nir_nav.targets.loihi2.formats import LOIHI2_FORMATS
from nir_nav.targets.loihi2.netlist import HOST, Block, Connection


def slice_parallel_weights(
    connections: Sequence[Connection], blocks: Sequence[Block]
) -> Iterator[Connection]:
    groups: dict[tuple[int, int, int], list[Connection]] = {}
    for connection in connections:
        carries_spikes = connection.source != HOST and blocks[connection.source].is_lif
        if carries_spikes and connection.exponent >= LOIHI2_FORMATS.min_exact_exponent:
            key = (connection.source, connection.target, connection.delay)
            groups.setdefault(key, []).append(connection)
        else:
            yield connection
    for group in groups.values():
        slices = list(_iterate_slices(group)) if len(group) > 1 else group
        is_valid = all(part.exponent in LOIHI2_FORMATS.weight_exponents for part in slices)
        yield from slices if is_valid and len(slices) < len(group) else group


def _iterate_slices(group: Sequence[Connection]) -> Iterator[Connection]:
    """Yield the summed weights as signed 8-bit digits, least significant first."""
    bits = LOIHI2_FORMATS.weight_bits
    step = LOIHI2_FORMATS.weight_step
    exponent = min(connection.exponent for connection in group)
    entries = [
        (part.values.astype(np.int64) // step << part.exponent - exponent, part.rows, part.columns)
        for part in group
    ]
    values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    total = sparse.csr_matrix((values, (rows, columns))).tocoo()
    remainder = total.data
    sign_bit = 1 << (bits - 1)
    while remainder.any():
        digits = (remainder + sign_bit) % (2 * sign_bit) - sign_bit
        if (is_nonzero := digits != 0).any():
            yield replace(
                group[0],
                rows=total.row[is_nonzero],
                columns=total.col[is_nonzero],
                values=step * digits[is_nonzero],
                exponent=exponent,
            )
        remainder = (remainder - digits) >> bits
        exponent += bits
