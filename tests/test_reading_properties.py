"""Seeded searches, by Hypothesis, for a shape, type or crop that reads wrongly."""

import itertools

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from launch import decode, encode, examples_of, normalization

import common
import train_fields
import train_score
from common import Fields

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
names = (f"{number}.npy" for number in itertools.count())
shapes = arrays.array_shapes(min_dims=4, max_dims=5, max_side=5)
dtypes = arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes()


def stored(x, ndim):
    np.save(name := next(names), x)
    return Fields("x", name, ndim)


@seeded
@given(arrays.arrays(dtypes, shapes), st.sampled_from("CF"), st.data())
def test_any_shape_type_and_order_reads_as_numpy_indexes_it(x, order, data):
    fields, row = stored(np.asarray(x, order=order), x.ndim - 2), len(x) - 1
    cells = [
        np.array(data.draw(st.lists(st.integers(0, side - 1), min_size=1))) for side in x.shape[2:]
    ]
    with np.errstate(invalid="ignore"):  # signalling NaNs
        expected = x[row].astype(np.float64)
        np.testing.assert_array_equal(fields.read(row), expected)
        for axis, along in enumerate(cells, start=1):
            expected = expected.take(along, axis)
        np.testing.assert_array_equal(fields.read(row, cells), expected)
    assert fields.shape == x.shape


@seeded
@given(shapes, st.integers(-8, 8), st.sampled_from([0, 1, 1e4]), st.booleans(), st.integers(1, 50))
def test_normalization_is_numpys_and_a_round_trip(monkeypatch, shape, power, offset, log, slab):
    monkeypatch.setattr(common, "SLAB", slab)
    rng, axes = np.random.default_rng(0), (0, *range(2, len(shape)))
    x = (rng.random(shape) + 0.1 + offset) * 10.0**power
    x[1:][rng.random(x[1:].shape) < 0.2] = np.nan
    norm = normalization(x, "log" if log else "none")
    seen = np.log(x) if log else x
    np.testing.assert_allclose(norm.mean.ravel(), np.nanmean(seen, axes), rtol=1e-9)
    np.testing.assert_allclose(norm.std.ravel(), np.nanstd(seen, axes), rtol=1e-6)
    np.testing.assert_allclose(decode(norm, encode(norm, x)), x, rtol=1e-5)


@seeded
@given(
    st.tuples(*[st.tuples(st.integers(2, 9), st.booleans())] * 2),
    st.integers(1, 12),
    st.integers(0, 99),
)
def test_a_crop_is_a_connected_piece_and_its_input_matches(axes, crop, step):
    grid, periodic = zip(*axes, strict=True)
    path = stored(np.indices(grid)[None], 2).parts[0].paths[0]
    common_keys = {"train_data": path, "train_input": path, "periodic": periodic, "crop": crop}
    scored = examples_of(train_score, **common_keys)
    mapped = examples_of(train_fields, **common_keys, widths=[4])
    a, b = scored.batch(step, [0]), mapped.batch(step, [0])
    for target, given_field in ((a.x, a.condition), (b.y, train_fields.centre(b.x, b.y.shape[2:]))):
        np.testing.assert_array_equal(target, given_field)
        places = decode(scored.norms["data"], target[0].numpy()).round()
        assert places.shape == (2, *np.minimum(grid, crop))
        for axis, (side, wrap) in enumerate(axes):
            moves = np.diff(places[axis], axis=axis)
            assert ((moves % side if wrap else moves) == 1).all()
