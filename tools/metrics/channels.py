"""Whether the channels of a member vary together as the truth's do."""

import numpy as np

from common import Array, Fields, spread_out

from .errors import Scores

MOST_SAMPLES = 64
MOST_MEMBERS = 4


def score_differences(pred: Array, truth: Fields) -> list[Scores]:
    """For each channel, the roughness of its difference from its partner, over the truth's.

    Detail is the change from one cell to the next, in units of its RMS in the truth. A channel's
    partner is the other whose true detail correlates most with its own.
    """
    products = np.zeros((2, truth.channels, truth.channels))  # of the members, and of the truth
    for row in spread_out(len(truth), MOST_SAMPLES):
        y = truth.read(row).numpy()
        for x in pred[:MOST_MEMBERS, row]:
            for axis in range(2, y.ndim + 1):
                detail = np.diff(np.stack([x, y]), axis=axis).reshape(2, len(y), -1)
                detail = detail[..., ~np.isnan(detail).any((0, 1))]
                products += detail @ detail.swapaxes(1, 2)
    sizes = np.sqrt(products[1].diagonal())
    ours, true = products / np.outer(sizes, sizes)
    scores = []
    for a, likeness in enumerate(np.nan_to_num(abs(true)) - 2 * np.eye(len(true))):
        b = int(likeness.argmax())
        sign = np.sign(true[a, b])
        found, wanted = (each[a, a] + each[b, b] - 2 * sign * each[a, b] for each in (ours, true))
        scores.append({"partner": b, "difference_roughness": np.sqrt(found / wanted)})
    return scores
