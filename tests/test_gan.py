import copy
import shutil

import numpy as np
import pytest
import torch
from launch import CPU, call, checkpoint, decode, encode, examples_of, metrics
from scipy import stats

import train_gan as tg

BANDS = {"a": ["u", "v", "own"], "b": ["product", "v", "u", "sum"], "c": ["sum", "u"]}
TERMS = ["hidden", "shared", "reconstruction", "kl", "cycle", "latent_cycle", "adv"]


def view(rng, sensor, count, grid):
    """Scenes of two free bands, far from the origin, and of bands that follow from them."""
    u, v, own = rng.standard_normal((3, count, *grid))
    bands = {"u": 280 + 10 * u, "v": 1e-3 * v, "own": own, "sum": u + 2 * v, "product": u * v}
    return np.stack([bands[band] for band in BANDS[sensor]], axis=1)


@pytest.fixture
def settings(rng):
    sensors = {}
    for name, count, grid in (("a", 9, (8, 8)), ("b", 20, (7, 10)), ("c", 5, (6, 6))):
        np.save(f"{name}.npy", view(rng, name, count, grid))
        sensors[name] = {"train_data": f"{name}.npy", "valid_data": f"{name}.npy"}
        sensors[name]["bands"] = list(BANDS[name])
    small = {"widths": [8], "adv_widths": [8], "latent": 2, "batch_size": 2, "steps": 2}
    small |= {"jitter": 0, "disagreement": 0}
    return small | {"sensors": sensors, "warmup": 0, "log_every": 1, "run_dir": "run"}


def predict(**changes):
    pair = {"source": "a", "target": "b", "input": "a.npy"}
    call("train_gan", "predict", run_dir="run", **pair | changes)
    return np.load("run/prediction.npy")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("a", {"bands": ["u", "v"]}, "train_data of a has 3 channels; the model needs 2"),
        ("a", {"bands": ["u", "v", "u"]}, "sensor 'a' names 'u' twice"),
        ("c", {"bands": ["x", "y"]}, "sensor 'c' shares no band"),
        ("c", {"bands": []}, "sensor 'c' needs train_data and bands"),
        ("c", {"valid_data": None}, "sensor 'c' has no valid_data"),
        ("c", {"valid": "c.npy"}, "the nearest is 'valid_data'"),
    ],
)
def test_a_bad_sensor_is_named(settings, name, changes, message):
    settings["sensors"][name] |= changes
    assert message in call("train_gan", **settings, status=2).err


def test_a_band_that_the_target_lacks_has_no_effect_unless_asked(settings):
    call("train_gan", **settings)
    model = tg.load("run")
    x = np.load("a.npy")
    other = x.copy()
    other[:, 2] *= -1

    def change(**keys):
        a, b = (tg.generate(model, y, source="a", target="b", **keys) for y in (x, other))
        return abs(a - b).max()

    assert change() == 0 < change(shared_only=False)


def test_a_bad_pair_or_changed_bands_are_named(settings):
    call("train_gan", **settings)
    with pytest.raises(AssertionError, match=r"one of the sensors \['a', 'b', 'c'\]"):
        predict(target="d")
    with pytest.raises(AssertionError, match="input has 4 channels; the model needs 3"):
        predict(input="b.npy")
    settings["sensors"]["a"]["bands"] = ["v", "u", "own"]
    assert "bands is" in call("train_gan", **settings, status=2).err


def test_shared_bands_keep_their_units_and_the_skip_is_least_squares(settings):
    np.save("a.npy", np.load("a.npy") * np.reshape([3, 0.5, 1], (3, 1, 1)) - 100e-5)
    examples = examples_of(tg, **settings)
    cfg, bands = examples.cfg, examples.bands
    model = tg.Translator(cfg, bands, {})
    model.fit_skips(examples)
    a, b = np.load("a.npy"), np.load("b.npy")
    x = torch.from_numpy(encode(examples.norms["a"], a)).movedim(1, -1)
    guess = decode(examples.norms["b"], model.skips[0][1](x).movedim(-1, 1).numpy())
    np.testing.assert_allclose(guess[:, [2, 1]], a[:, :2], rtol=1e-4, atol=1e-8)

    def columns(u, v):
        return np.stack([u.ravel(), v.ravel(), np.ones(u.size)], axis=1)

    slopes = np.linalg.lstsq(columns(b[:, 2], b[:, 1]), b[:, 0].ravel())[0]
    np.testing.assert_allclose(guess[:, 0].ravel(), columns(a[:, 0], a[:, 1]) @ slopes, rtol=0.01)


@pytest.mark.slow
def test_it_beats_regression_without_pairs_and_validation_tracks_the_true_error(settings, rng):
    del settings["sensors"]["c"]
    every = {"valid_every": 20, "snapshot_every": 20, "log_every": 20}
    call(
        "train_gan",
        **settings | every | {"steps": 120, "widths": [24], "batch_size": 4, "lr": 0.01},
        optimizer="AdamW",
    )
    np.save("new.npy", x := view(rng, "a", 8, (12, 9)))
    truth = (x[:, 0] - 280) / 10 * x[:, 1] * 1e3
    errors = [
        np.abs(
            predict(input="new.npy", checkpoint=f"run/snapshot_{step:07d}.pt")[:, 0] - truth
        ).mean()
        for step in range(20, 121, 20)
    ]
    assert errors[-1] < 0.6 * np.abs(truth).mean()  # no line through u and v does better than 0
    assert np.corrcoef(errors, [line["valid_loss"] for line in metrics("run")])[0, 1] > 0.95


@pytest.mark.slow
def test_the_loss_is_the_weighted_sum_and_every_term_has_a_gradient(settings):
    weights = {f"{term}_weight": 0.1 * (place + 1) for place, term in enumerate(TERMS)}
    call("train_gan", **settings | weights)
    line = metrics("run")[0] | {"adv": metrics("run")[0]["adv_generator"]}
    assert line["loss"] == pytest.approx(sum(weights[f"{t}_weight"] * line[t] for t in TERMS), 1e-5)
    for key in weights:
        call("train_gan", **settings | weights | {key: 0, "run_dir": key})
        with pytest.raises(AssertionError):
            torch.testing.assert_close(checkpoint(key)["model"], checkpoint("run")["model"])


def test_one_backward_pass_gives_each_network_its_own_gradient(settings):
    examples = examples_of(tg, **settings)
    cfg, bands = examples.cfg, examples.bands
    model, discriminator = tg.Translator(cfg, bands, {}), tg.Discriminators(cfg, bands)
    model.fit_skips(examples)
    networks = (model, model, discriminator, discriminator)
    terms = tg.translation_losses(cfg, networks, examples.batch(0, [0, 1]))
    for network, own in (
        (model, terms["loss"]),
        (discriminator, terms["adv_real"] + terms["adv_fake"]),
    ):
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        joint = torch.autograd.grad(sum(terms.values()).sum(), weights, retain_graph=True)
        torch.testing.assert_close(
            joint, torch.autograd.grad(own.sum(), weights, retain_graph=True)
        )

    scenes = tg.to_scenes(examples.batch(0, [0]).x[0], torch.zeros(()), (False, False))
    _, mean, log_std = model.encode(0, scenes.x, scenes)
    posterior, prior = (
        torch.distributions.Normal(mean, log_std.exp()),
        torch.distributions.Normal(0, 1),
    )
    twin = copy.deepcopy(bands["a"])
    pair = tg.Translator(cfg, {"a": twin, "b": twin}, {})
    pair.encoders[0] = pair.encoders[1] = model.encoders[0]
    pair.shared = model.shared
    pair.whiteners[0] = pair.whiteners[1] = model.whiteners[0]
    scenes = scenes._replace(noise=torch.zeros_like(mean))
    expected = torch.distributions.kl_divergence(posterior, prior).mean()
    torch.testing.assert_close(pair([scenes, scenes])[0]["kl"][0], expected)


@pytest.mark.parametrize("periodic", [False, True])
def test_tiles_leave_no_seam_and_holes_stay(settings, rng, periodic):
    call("train_gan", **settings | {"periodic": periodic, "widths": [8, 6], "lr": 0.05})
    x = view(rng, "a", 2, (23, 17))
    x[0, :, 4:9, :3] = x[1, 2, 20, 11] = np.nan
    np.save("scene.npy", x)
    for members in (None, 2):
        whole = predict(input="scene.npy", tile=None, members=members)
        tiled = predict(input="scene.npy", tile=5, members=members)
        deviations = np.nanstd(whole, (-1, -2), keepdims=True)
        np.testing.assert_allclose(tiled / deviations, whole / deviations, atol=1e-4, rtol=0)
        assert (np.isnan(whole) == np.isnan(x).any(1, keepdims=True)).all()
    assert whole.shape == (2, 2, 4, 23, 17) and np.nanmean(abs(whole[0] - whole[1])[:, 0]) > 1e-3


def test_the_latents_noise_is_standard_normal():
    noise = tg.normal_noise([3], 4, [np.arange(100)] * 2, CPU)[0].numpy()
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    for axis in range(3):
        assert abs((noise * np.roll(noise, 1, axis)).mean()) < 0.02


def test_validation_counts_each_sample_once_whatever_the_sensors_sizes(settings):
    call("train_gan", **settings | {"lr": 1e-30})
    shutil.copy("c.npy", "twice_1.npy")
    shutil.copy("c.npy", "twice_2.npy")
    settings["sensors"]["c"]["valid_data"] = "twice_*.npy"
    call("train_gan", **settings | {"lr": 1e-30, "run_dir": "twice"})
    assert metrics("twice")[-1]["valid_loss"] == pytest.approx(metrics("run")[-1]["valid_loss"])


def test_the_order_of_the_sensors_changes_nothing(settings):
    call("train_gan", **settings)
    reordered = dict(reversed(settings["sensors"].items()))
    call("train_gan", **settings | {"sensors": reordered, "run_dir": "reordered"})
    assert metrics("reordered") == metrics("run")


def test_step_decay(settings):
    call("train_gan", **settings | {"steps": 5, "schedule": "step", "decay_every": 2, "lr": 0.01})
    assert [line["lr"] for line in metrics("run")] == [0.01, 0.01, 0.005, 0.005, 0.0025]


def test_holdout_scores_only_what_both_sensors_saw(settings):
    for name in "ac":
        np.save(f"{name}.npy", view(np.random.default_rng(1), name, 4, (8, 8)))
    call("train_gan", **settings, source="a", target="c")
    call("holdout", "run")
    np.testing.assert_allclose(np.load("run/truth.npy"), np.load("c.npy"), rtol=1e-6)
    np.save("c.npy", np.load("c.npy")[::-1])
    assert "different scenes" in call("holdout", "run", status=2).err
