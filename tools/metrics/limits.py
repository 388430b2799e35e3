"""What is physical for a channel, by the same rules as in the scripts."""

from collections.abc import Sequence

import numpy as np
import torch

import common
from common import Array, Fields, Json, Normalization


def bounds_of(observed: Fields, norm: Normalization, model_range: Array) -> Array:
    """(C, 2): described, or guessed from what is observed. A guess yields to the model's values.

    `norm` is that of the observations, and `model_range` is (2, C).
    """
    common.guess_bounds(norm, observed)
    given = torch.tensor(model_range, dtype=torch.float64).view_as(norm.extremes)
    return norm.find_bounds(common.AUTO, given).flatten(1).T.numpy()


def order_extremes(x: Array, channels: Sequence[Json], axis: int) -> None:
    """Where a day's minimum has passed its maximum, swap them. No value is changed."""
    for pair in common.ordered_pairs(channels):
        a, b = (np.moveaxis(x, axis, 0)[at] for at in pair)
        crossed = a > b
        a[crossed], b[crossed] = b[crossed], a[crossed]
