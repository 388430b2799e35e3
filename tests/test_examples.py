"""The patches of docs/examples, and what else a copy may rely on."""

import importlib
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launch import ROOT, assert_same_run, call, copy_of, examples_of, metrics
from matplotlib.image import imread

import common
import train_consistency
import train_score

TINY = {"widths": [8, 8], "steps": 4, "batch_size": 2, "log_every": 1, "valid_every": 2}
TINY |= {"run_dir": "run"}


def patched(example):
    text = (ROOT / f"docs/examples/{example}.patch").read_text()
    assert text.count("\n") <= 40
    original = ROOT / text.split()[1]
    subprocess.run(["patch", "-F0", "-o", "patched.py", original], input=text.encode(), check=True)
    return copy_of(Path("patched.py").resolve(), "mine")


@pytest.fixture
def pairs(rng):
    x = rng.standard_normal((64, 1, 8, 8))
    np.save("x.npy", x)
    np.save("y.npy", x + 0.5 * rng.standard_normal(x.shape))
    return {
        f"{split}_{key}": f"{name}.npy"
        for split in ("train", "valid")
        for key, name in (("data", "y"), ("input", "x"))
    }


@pytest.mark.slow
def test_attention_with_dropout_resumes_exactly_and_sees_the_whole_field(pairs):
    script = patched("attention")
    keys = TINY | pairs | {"widths": [8], "lr": 0.05, "warmup": 0}
    call("mine", **keys | {"run_dir": "unbroken"})
    for _ in range(4):
        call("mine", **keys, max_minutes=1e-9)
    assert_same_run("unbroken", "run")
    x = np.zeros((2, 1, 8, 32))
    x[1, ..., -8:] = 3
    a, b = (
        script.generate(script.load("run"), each[None], common_noise=True, sample_steps=3)
        for each in x
    )
    assert abs(a - b)[..., 0].max() > 1e-6  # beyond the convolutions' reach


def test_flow_matching_learns_a_known_posterior_and_its_parent_refuses_it(pairs):
    script = patched("flow_matching")
    call(
        "mine", **TINY | pairs | {"steps": 150, "batch_size": 8, "valid_every": 150, "widths": [16]}
    )
    x = np.load("x.npy")[:16]
    assert (script.generate(script.load("run"), x) - x).std() == pytest.approx(0.5, rel=0.2)
    for words in (["predict", "input=x.npy"], ["train"]):
        assert "written by mine.py" in call("train_score", *words, run_dir="run", status=2).err


def test_a_copy_opens_its_parents_run_and_says_so(case):
    copy_of(case.script, "mine")
    assert (
        "opened by its copy mine.py"
        in call("mine", "predict", **case.predicting, output="y.npy").out
    )


def test_the_physics_loss_is_0_for_a_solution_under_every_symmetry_and_is_logged(rng):
    patched("physics_loss")
    u = rng.standard_normal((4, 1, 8, 8))
    np.save("u.npy", u)
    np.save("f.npy", sum(np.roll(u, by, axis) - u for by in (1, -1) for axis in (2, 3)))
    np.save("wrong.npy", -np.load("f.npy"))
    keys = TINY | {"augment": True, "lr": 1e-9, "periodic": True, "physics_weight": 1}
    keys |= {f"{split}_{key}": "u.npy" for split in ("train", "valid") for key in ("data", "input")}
    call("mine", **keys, train_source="f.npy", valid_source="wrong.npy")
    line = metrics("run")[-1]
    assert line["physics"] < 1e-8 and line["valid_physics"] == pytest.approx(4, rel=0.3)


def test_data_simulated_on_the_fly_resumes_exactly(monkeypatch):
    script = patched("simulated_data")
    monkeypatch.setattr(script.GaussianFields, "__len__", lambda _: 20)
    keys = TINY | {"steps": 2}
    call("mine", **keys | {"run_dir": "unbroken"})
    for _ in range(2):
        call("mine", **keys, max_minutes=1e-9)
    assert_same_run("unbroken", "run")


@pytest.mark.parametrize("kind", ["dataset", "xarray", "zarr"])
def test_a_lazy_source_gives_the_batches_of_its_array(rng, kind):
    x = rng.standard_normal((6, 2, 8, 8))
    if kind == "dataset":
        source = torch.utils.data.Subset(torch.tensor(x), range(6))
    else:
        source = (
            importlib.import_module(kind).DataArray(x)
            if kind == "xarray"
            else importlib.import_module(kind).array(x)
        )
    a, b = (examples_of(train_score, train_data=each).batch(0, range(3)).x for each in (x, source))
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def test_a_new_term_is_logged_in_training_and_validation(case, monkeypatch):
    script = importlib.import_module(case.module)
    compute = getattr(script, case.loss)

    def with_a_term(*args, **keys):
        losses = compute(*args, **keys)
        return losses | {"mine": 0 * losses["loss"] + 7}

    monkeypatch.setattr(script, case.loss, with_a_term)
    case.train(steps=2)
    assert metrics("run")[-1]["mine"] == pytest.approx(7) == metrics("run")[-1]["valid_mine"]


def test_ranks_and_steps_draw_their_own_numbers():
    def draw(rank, step):
        train_score.seed_torch(
            train_score.Settings(), train_score.Job(rank, 2, torch.device("cpu")), step
        )
        return torch.rand(()).item()

    assert len({draw(0, 1), draw(1, 1), draw(0, 2)}) == 3 and draw(1, 1) == draw(1, 1)


def test_each_validation_leaves_a_picture_and_changes_no_number(case, monkeypatch):
    pictures = sorted((case.run_dir / "pictures").iterdir())
    assert [path.stem for path in pictures] == ["0000004", "0000008", "0000012"]
    assert imread(pictures[0]).std() > 0
    monkeypatch.setattr(f"{case.module}.illustrate", lambda *_: [torch.zeros(2, 2)])
    case.train(snapshot_every=6)
    assert_same_run(case.run_dir, "run")


def test_a_picture_holds_its_fields():
    cfg = train_score.Settings(run_dir="run")
    train_score.join_job(cfg, training=True)
    with common.RunFolder("run") as folder:
        folder.begin(cfg, "train_score.py", {}, {}, 0)
        folder.show(1, [torch.full((192, 2), x) for x in (0.0, np.nan, 1.0)])
    torch.distributed.destroy_process_group()
    row = (255 * imread("run/pictures/0000001.png")).round()[5].tolist()
    assert row == [0, 0, 128, 128] + [0] * 10 + [170, 170, 0, 0]


def test_a_prior_meets_stations_between_its_cells_and_means_over_time(rng):
    np.save("x.npy", x := 280 + rng.standard_normal((12, 1, 8, 8)).cumsum(0))
    call("train_score", **TINY, train_data="x.npy", markov_order=1)
    model = train_score.load("run")
    places = torch.rand(1, 1, 5, 2) * 1.6 - 0.8

    def at_stations(trajectory):
        return F.grid_sample(trajectory, places.expand(4, -1, -1, -1), align_corners=False)

    y = at_stations(torch.tensor(x[:4]).float())
    drawn = train_score.generate(model, y, observe=at_stations, length=4, solver_steps=8)
    torch.testing.assert_close(at_stations(drawn), y, rtol=0, atol=0.02)
    with pytest.raises(common.InputError, match="observations' shape"):
        train_score.generate(model, y[:2], observe=at_stations, length=4)

    def daily(x):
        return x.reshape(3, 4, 1, 4, 2, 4, 2).mean((1, 4, 6))

    keys = {"factor": 2, "time_factor": 4, "time_mean": True, "sample_steps": 8}
    np.testing.assert_allclose(
        daily(train_score.generate(model, daily(x), **keys)), daily(x), atol=0.02
    )


def test_the_original_schedule_is_song_et_als_and_more_passes_conserve_too(rng):
    cfg = train_consistency.Settings(schedule="original", levels=[2, 150], steps=100)
    assert [train_consistency.intervals(cfg, step) for step in (0, 25, 100)] == [2, 76, 150]
    np.save("x.npy", x := rng.standard_normal((4, 1, 8, 8)))
    call("train_consistency", **TINY, train_data="x.npy", schedule="original", crps_weight=0)
    model = train_consistency.load("run")
    one, three = (train_consistency.generate(model, x, factor=2, sample_steps=n) for n in (1, 3))
    assert abs(one - three).max() > 0.01
    np.testing.assert_allclose(three.reshape(4, 1, 8, 2, 8, 2).mean((3, 5)), x, atol=1e-5)
