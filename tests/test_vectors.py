"""`vectors` in each script: a gradient must stay the gradient of its potential, however turned."""

import numpy as np
import pytest
from launch import call, decode, examples_of

import train_consistency
import train_fields
import train_gan
import train_score

BANDS = ["potential", "x", "y", "z"]


def gradient(scalar):
    return np.stack([np.roll(scalar, -1, a) - np.roll(scalar, 1, a) for a in range(scalar.ndim)])


def drawn(script, ndim, vectors):
    """Augmented samples of x.npy in physical units, from each of the script's inputs."""
    settings = {"ndim": ndim, "periodic": True, "augment": True, "vectors": vectors, "widths": [4]}
    settings["batch_size"] = 400
    if script is train_gan:
        bands = BANDS[: 1 + ndim]
        backwards = {"path": "x.npy", "channels": list(range(ndim, -1, -1))}
        settings["sensors"] = {
            "a": {"train_data": "x.npy", "bands": bands},
            "b": {"train_data": backwards, "bands": bands[::-1]},
        }
        examples = examples_of(script, **settings)
        a, b = (x.movedim(-1, 1).numpy() for x in examples.batch(0, range(400)).x)
        return decode(examples.norms["a"], a), decode(examples.norms["b"], b)[:, ::-1]
    settings["train_data"] = "x.npy"
    if script is not train_consistency:
        settings["train_input"] = "x.npy"
    examples = examples_of(script, **settings)
    stacks = examples.batch(0, range(400))[: len(examples.fields)]
    return [decode(examples.norms["data"], x.numpy()) for x in stacks]


@pytest.mark.parametrize("script", [train_score, train_consistency, train_fields, train_gan])
@pytest.mark.parametrize(("ndim", "symmetries"), [(2, 8), (3, 48)])
def test_a_gradient_stays_the_gradient_under_every_symmetry(rng, script, ndim, symmetries):
    scalar = rng.standard_normal([4] * ndim).cumsum(0) * 30 + 1000  # neither isotropic nor centred
    np.save("x.npy", np.concatenate([scalar[None], gradient(scalar)])[None])
    for stack in drawn(script, ndim, [list(range(1, 1 + ndim))]):
        seen = set()
        for x in stack:
            np.testing.assert_allclose(x[1:], gradient(x[0]), atol=1e-3)
            peak = np.unravel_index(x[0].argmax(), x[0].shape)
            seen.add(np.roll(x[0], np.negative(peak), range(ndim)).tobytes())
        assert len(seen) == symmetries


def test_every_step_of_a_window_turns_alike_with_a_steady_wind(rng):
    """The wind has a mean, which a shift in the normalization would not turn."""
    scalar = rng.standard_normal((3, 6, 6)) + np.arange(6) * 10
    np.save("x.npy", np.stack([[each, *np.gradient(each)] for each in scalar]))
    keys = {"train_data": "x.npy", "markov_order": 1, "augment": True, "vectors": [[1, 2]]}
    examples = examples_of(train_score, **keys)
    steps = examples.batch(0, range(16)).x.reshape(-1, 3, 6, 6).numpy()
    for x in decode(examples.norms["data"], steps):
        np.testing.assert_allclose(x[1:], np.gradient(x[0]), atol=1e-4)


def test_a_sensors_vectors_may_be_named_and_must_be_whole(rng):
    np.save("x.npy", rng.standard_normal((1, 3, 4, 4)))
    np.testing.assert_array_equal(drawn(train_gan, 2, [["x", "y"]]), drawn(train_gan, 2, [[1, 2]]))
    sensors = {name: {"train_data": "x.npy", "bands": ["t", "u", name]} for name in "vw"}
    error = call("train_gan", sensors=sensors, vectors=[["u", "v"]], status=2).err
    assert "sensor 'w' has only a part" in error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vectors": [[0, 7]]}, "vectors must list 2"),
        ({"vectors": [[0, 0]]}, "none twice"),
        ({"vectors": [[0]]}, "vectors must list 2"),
    ],
)
def test_bad_vectors_are_named(case, changes, message):
    assert message in case.train(**changes, status=2).err


def test_a_vector_can_have_no_log(rng):
    np.save("x.npy", rng.random((2, 2, 4, 4)))
    settings = {"train_data": "x.npy", "vectors": [[0, 1]], "transform": "log"}
    assert "no log" in call("train_consistency", **settings, status=2).err
