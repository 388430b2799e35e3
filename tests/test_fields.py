import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launch import (
    CPU,
    assert_same_run,
    call,
    checkpoint,
    decode,
    encode,
    examples_of,
    metrics,
)

import train_fields as tf
from common import Fields
from tools.metrics.density import cloud_in_cell

TINY = {"train_data": "y.npy", "train_input": "x.npy", "widths": [4, 4], "steps": 4, "warmup": 0}
TINY |= {"batch_size": 2, "run_dir": "run", "log_every": 1, "lr": 0.05}
VALID = {"valid_data": "y.npy", "valid_input": "x.npy", "valid_every": 1}


def train(**changes):
    return call("train_fields", **TINY | changes)


def predict(**changes):
    call("train_fields", "predict", **{"run_dir": "run", "input": "x.npy"} | changes)
    return np.load("run/prediction.npy")


def write_pairs(rng, grid, factor=1, count=4):
    x = rng.standard_normal((count, 2, *grid))
    y = np.kron(x, np.ones([factor] * len(grid)))
    np.save("x.npy", x)
    np.save("y.npy", y + 0.3 * rng.standard_normal(y.shape))


def pairs(**settings):
    examples = examples_of(tf, train_data="y.npy", train_input="x.npy", **settings)
    return examples.cfg, examples


def random_model(cfg, examples):
    model = tf.Emulator(cfg, examples.norms)
    for weight in model.vnet.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return lambda x, wraps: model(x, wraps, tf.Context(), None)


def gradient(scalar):
    return np.stack([np.roll(scalar, -1, a) - np.roll(scalar, 1, a) for a in range(scalar.ndim)])


@pytest.mark.parametrize(("ndim", "symmetries"), [(2, 8), (3, 48)])
def test_a_gradient_stays_the_gradient_under_every_symmetry(rng, ndim, symmetries):
    scalar = rng.standard_normal([4] * ndim).cumsum(0) * 30 + 1000  # neither isotropic nor centred
    np.save("x.npy", scalar[None, None])
    np.save("y.npy", gradient(scalar)[None])
    settings = {"vectors": (tuple(range(ndim)),), "input_vectors": (), "widths": (4,)}
    _, examples = pairs(ndim=ndim, periodic=True, augment=True, **settings)
    batch, seen = examples.batch(0, range(500)), set()
    for x, y in zip(batch.x.numpy(), batch.y.numpy(), strict=True):
        turned = decode(examples.norms["input"], x)[0]
        np.testing.assert_allclose(decode(examples.norms["data"], y), gradient(turned), atol=1e-3)
        peak = np.unravel_index(x[0].argmax(), turned.shape)
        seen.add(np.roll(x[0], np.negative(peak), range(ndim)).tobytes())
    assert len(seen) == symmetries


@pytest.mark.parametrize(
    ("widths", "blocks", "patch"), [((4,), 1, 1), ((4, 4), 1, 2), ((4, 4), 2, 1), ((4, 4, 4), 1, 1)]
)
def test_a_crop_with_its_margin_gives_what_the_whole_box_does(rng, widths, blocks, patch):
    write_pairs(rng, (32, 32))
    cfg, examples = pairs(periodic=True, widths=widths, blocks=blocks, patch=patch)
    model, x, stride = random_model(cfg, examples), examples.batch(None, [0]).x, tf.stride(cfg)
    whole = model(x, (True, True))
    shifted = model(x.roll(stride, -1), (True, True))
    torch.testing.assert_close(shifted, whole.roll(stride, -1), atol=1e-3, rtol=1e-4)
    cells = torch.arange(stride - tf.margin(cfg), 3 * stride + tf.margin(cfg)) % 32
    crop = model(x[:, :, cells][..., cells], (False, False))
    inside = slice(stride, 3 * stride)
    torch.testing.assert_close(crop, whole[..., inside, inside], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(("grid", "factor"), [((13, 10), 1), ((7, 9), 3), ((6, 4, 7), 2)])
def test_tiled_equals_whole(rng, grid, factor, periodic):
    write_pairs(rng, grid, factor, count=2)
    train(ndim=len(grid), factor=factor, periodic=periodic, steps=2, noise_channels=1)
    whole = predict(tile=None, members=2)
    for tile in (5, 8):
        error = np.abs(predict(tile=tile, members=2) - whole).max() / whole.std()
        print(f"tiled against whole: {error:.1e}")
        assert error < 1e-4
    assert np.abs(whole[0] - whole[1]).mean() > 1e-3


def test_crops_read_only_their_cells_and_stay_with_a_file(rng, monkeypatch):
    write_pairs(rng, (64, 64))
    cfg, examples = pairs(
        periodic=True, crop=8, widths=(4,), blocks=1, crops_per_file=3, batch_size=4
    )
    reads, read = [], Fields.read

    def watched(fields, row, cells, device):
        reads.append((fields.name, row, [len(along) for along in cells]))
        return read(fields, row, cells)

    monkeypatch.setattr(Fields, "read", watched)
    batches = [examples.batch(step, range(4)) for step in range(3)]
    assert {(name, *sides) for name, _, sides in reads} == {
        ("train_input", 12, 12),
        ("train_data", 8, 8),
    }
    rows = [row for _, row, _ in reads[::2]]
    assert sorted(rows[::3]) == [0, 1, 2, 3] and rows == np.repeat(rows[::3], 3).tolist()
    assert tf.margin(cfg) == 2 and not torch.equal(*batches[0].y[:2])


@pytest.mark.parametrize("factor", [2, 3])
def test_the_input_is_interpolated_as_torch_does(rng, factor):
    write_pairs(rng, (5, 6), factor)
    cfg, examples = pairs(factor=factor)
    fields, cells = examples.fields["input"], [np.arange(5 * factor), np.arange(6 * factor)]
    x = tf.read_input(cfg, fields, examples.norms, [1], [0], cells, CPU)[0]
    coarse = torch.from_numpy(encode(examples.norms["input"], fields.read(1)))[None]
    expected = F.interpolate(coarse, scale_factor=factor, mode="bilinear")[0]
    np.testing.assert_allclose(x[:2], expected, atol=1e-5)


def test_the_noise_is_white_and_uniform():
    noise = tf.uniform_noise([7], 2, [np.arange(-100, 100)] * 2, CPU)[0].numpy()
    assert abs(noise.mean()) < 0.01 and noise.std() == pytest.approx(1, abs=0.01)
    assert abs(noise).max() == pytest.approx(math.sqrt(3), rel=1e-3)
    for axis in range(3):
        assert abs((noise * np.roll(noise, 1, axis)).mean()) < 0.015


def test_the_input_is_added_in_physical_units_where_it_is_the_same_quantity(rng):
    x = rng.standard_normal((4, 2, 8, 8)) * 10 + 280
    np.save("x.npy", x)
    np.save("y.npy", np.stack([0.9 * x[:, 0] + 28, x[:, 1] * 1e-3], axis=1))
    assert "added to the channels [0]" in train(lr=1e-30).out
    y = predict()
    np.testing.assert_allclose(y[:, 0], x[:, 0], rtol=1e-5)
    np.testing.assert_allclose(y[:, 1], x[:, 1].mean() * 1e-3, rtol=1e-5)


def test_it_learns_a_known_stencil_and_keeps_holes(rng):
    x = rng.standard_normal((16, 1, 16, 16))
    y = np.roll(x, 1, -1) - np.roll(x, -1, -2)
    np.save("y.npy", y)
    x[0, 0, 5, 5] = np.nan
    np.save("x.npy", x)
    train(periodic=True, widths=[16], steps=150, lr=0.02, log_every=100)
    found = predict()
    np.testing.assert_array_equal(np.isnan(found), np.isnan(x))
    assert np.mean((found - y)[1:] ** 2) < 0.03 * y.var()


def test_map2map_patterns_and_their_first_bad_pair(rng):
    for box in (1, 2, 10):
        Path(f"LH{box}").mkdir()
        for name in ("lin", "vel", "dis"):
            np.save(f"LH{box}/{name}.npy", rng.standard_normal((3, 4, 4, 4)))
    settings = {"ndim": 3, "train_input": "LH*/lin.npy,LH*/vel.npy", "train_data": "LH*/dis.npy"}
    assert "3 samples, 6 channels" in train(**settings, steps=1).out
    settings |= {"run_dir": "other", "status": 2}
    assert (
        "(LH1/lin.npy, row 0), sample 0 has the grid (4, 4, 4)" in train(**settings, factor=2).err
    )
    np.save("LH2/dis.npy", np.ones((3, 4, 4, 5)))
    assert "LH2/dis.npy has samples of" in train(**settings).err
    Path("LH2/dis.npy").unlink()
    assert "LH2/lin.npy has no partner" in train(**settings).err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vectors": [[0, 2]]}, "vectors must list 2 channels"),
        ({"schedule": "plateau"}, "needs valid_data"),
        ({"criterion": "MSE"}, '"MSELoss"'),
        ({"train_input": None}, "train_input is not set"),
    ],
)
def test_bad_settings_are_named(rng, changes, message):
    write_pairs(rng, (8, 8))
    assert message in train(**changes, status=2).err


@pytest.mark.slow
def test_plateaus_cut_the_rate_as_torch_does_and_across_a_resume(rng, monkeypatch):
    write_pairs(rng, (8, 8))
    scores = [5, 4, 4.5, 4.2, 3, 3.1, 3.2, 3.3, 3.4, 2]
    settings = VALID | {"schedule": "plateau", "plateau_patience": 1, "steps": 10}
    coming = itertools.cycle(scores)

    def validate(cfg, job, networks, valid_set):
        if networks.model.vnet.stem.weight.requires_grad:
            return {"valid_loss": next(coming)}
        return {
            "valid_loss": checkpoint(cfg.run_dir, "best.pt")["best"]
        }  # scored again on a resume

    monkeypatch.setattr(tf, "validate", validate)
    train(**settings, run_dir="unbroken")
    for _ in scores:
        train(**settings, max_minutes=1e-9)
    assert_same_run("unbroken", "run")
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.05)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=1)
    for line, score in zip(metrics("run"), scores, strict=True):
        assert line["lr"] == pytest.approx(optimizer.param_groups[0]["lr"])
        plateau.step(score)


@pytest.mark.parametrize(
    ("optimizer", "criterion"),
    list(zip(tf.Optimizer.__args__, itertools.cycle(tf.Criterion.__args__[1:-1]))),
)
@pytest.mark.slow
def test_each_optimizer_and_criterion_trains_and_resumes(rng, optimizer, criterion):
    write_pairs(rng, (8, 8))
    settings = {"optimizer": optimizer, "criterion": criterion, "residual": False, "lr": 0.003}
    train(**settings, **VALID, run_dir="unbroken")
    train(**settings, **VALID, max_minutes=1e-9)
    train(**settings, **VALID)
    assert_same_run("unbroken", "run")
    assert metrics("run")[-1]["valid_loss"] < metrics("run")[0]["valid_loss"]


def test_a_run_starts_from_another_runs_weights(rng):
    write_pairs(rng, (8, 8))
    train(run_dir="parent")
    before = predict(checkpoint="parent/checkpoint.pt")
    np.save("other.npy", 3 * np.load("y.npy") + 1)
    train(init_from="parent/checkpoint.pt", train_data="other.npy", adversarial=True, lr=1e-30)
    np.testing.assert_allclose(predict(), before, atol=1e-5)
    assert (
        "widths" in train(init_from="parent/checkpoint.pt", run_dir="c", widths=[8], status=2).err
    )


def test_the_discriminator_joins_at_its_step_and_has_its_own_rate(rng):
    write_pairs(rng, (4, 4), factor=2)
    train(factor=2, run_dir="plain", snapshot_every=1)
    train(
        factor=2,
        adversarial=True,
        adv_start=2,
        adv_lr=1e-3,
        adv_weight_decay=0,
        snapshot_every=1,
        **VALID,
    )
    terms = {f"{v}adv_{term}" for term in ("real", "fake", "generator") for v in ("", "valid_")}
    assert [terms <= line.keys() for line in metrics("run")] == [False, False, True, True]
    second, third = (checkpoint("run", f"snapshot_000000{step}.pt") for step in (2, 3))
    torch.testing.assert_close(second["model"], checkpoint("plain", "snapshot_0000002.pt")["model"])
    moved = third["discriminator"]["layers.0.weight"] - second["discriminator"]["layers.0.weight"]
    assert moved.abs().max() == pytest.approx(1e-3 / 2, rel=0.01)  # Adam's first step, half way


def test_spectral_norm_finds_the_largest_singular_value(rng):
    write_pairs(rng, (8, 8))
    cfg, examples = pairs(adv_widths=(4,))
    discriminator = tf.Discriminator(cfg, examples.norms)
    for _ in range(500):
        discriminator.iterate()
    first, last = discriminator.layers
    weight = first.weight / torch.linalg.matrix_norm(first.weight.flatten(1), 2)
    x = torch.randn(1, 4, 8, 8)
    h = F.leaky_relu(F.conv2d(x, weight, first.bias, 2, 2), 0.2).movedim(1, -1)
    torch.testing.assert_close(
        discriminator(x), h @ F.normalize(last.weight).T + last.bias, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("balance", "expected"), [(False, [3, 0.5 * 8]), (True, [3, 0.5 * 3])])
def test_the_adversarial_gradient_is_weighted_or_balanced(balance, expected):
    y = torch.zeros(1, 2, requires_grad=True)
    content, adversarial = tf.Fork.apply(y, 0.5, balance)
    (3 * content[0, 0] + 8 * adversarial[0, 1]).backward()
    assert y.grad[0].tolist() == expected


@pytest.mark.slow
def test_a_small_wave_of_displacement_gives_the_linear_density():
    """δ = -∇·ψ, which cloud-in-cell takes as a central difference."""
    side, box, k = 16, 80.0, 2 * math.pi / 16
    psi = np.zeros((3, side, side, side))
    psi[1] = 0.05 * np.sin(k * np.arange(side))[:, None]
    expected = -0.05 / (box / side) * math.sin(k) * np.cos(k * np.arange(side))
    delta = cloud_in_cell(psi + box / side / 2, box) - 1
    halves = (expected + np.roll(expected, 1)) / 2 / math.cos(k / 2) ** 2
    np.testing.assert_allclose(delta[0, :, 0], halves, atol=1e-9)

    np.save("truth.npy", psi[None] + box / side / 2)
    np.save("pred.npy", 2 * psi[None] + box / side / 2)
    call("evaluate", *f"--truth truth.npy --pred pred.npy --box-size {box} --json s.json".split())
    density = json.loads(Path("s.json").read_text())["density"]
    assert (density["transfer"][0], density["correlation"][0]) == pytest.approx((2, 1))
