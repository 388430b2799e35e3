import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from launch import ROOT, call, checkpoint, metrics

import common
import train_consistency
from train_score import SCRIPT, Settings


@pytest.fixture
def parse(monkeypatch):
    def parse(*words):
        monkeypatch.setattr(sys, "argv", ["train_score.py", *map(str, words)])
        return SCRIPT.parse_command_line()

    return parse


def write_config(**experiments):
    Path("config.json").write_text(json.dumps(experiments))


def test_the_command_line_beats_the_experiment_which_beats_the_defaults(parse):
    write_config(score={"lr": 0.5}, other={"lr": 0.25, "seed": 3, "widths": [4, 4, 4]})
    assert parse() == ("train", Settings(lr=0.5, run_dir="runs/score"))
    command, cfg = parse("predict", "widths=[8]", "--experiment", "other", "input=a=b $(c).npy")
    assert command == "predict"
    assert cfg == Settings(lr=0.25, seed=3, widths=(8,), input="a=b $(c).npy", run_dir="runs/other")
    assert parse("run_dir=2026")[1].run_dir == "2026"


@pytest.mark.parametrize(
    ("word", "steps"),
    [("steps=1e4", 10_000), ("steps=2Ki", 2048), ("samples=15Mi", 15 * 2**16), ("samples=17", 2)],
)
def test_the_length_of_a_run_can_be_overridden_either_way(parse, word, steps):
    for length in ({"steps": 7}, {"samples": "1Mi"}):
        write_config(score=length | {"batch_size": 16})
        assert parse(word)[1].steps == steps


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_editors_save_it(parse, encoding):
    text = '{\r\n\t"score": {"steps": 1e2, "train_data": "météo.npy"}\r\n}\r\n'
    Path("config.json").write_bytes(text.encode(encoding))
    assert parse()[1] == Settings(steps=100, train_data="météo.npy", run_dir="runs/score")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["batchsize=3"], "unknown key 'batchsize'; the nearest is 'batch_size'"),
        (["steps=1.5"], "steps=1.5: expected a whole number from 1"),
        (["steps=true"], "steps=true"),
        (["lr=NaN"], "lr=NaN: expected a number above 0"),
        (["widths=[8,0]"], "widths=[8, 0]"),
        (["widths=[]"], "widths=[]: expected a list of whole numbers"),
        (["betas=[0.9]"], "a list of 2"),
        (["augment=yes"], "true or false"),
        (["precision=half"], '"bf16" or "fp16"'),
        (["periodic=[true]"], "periodic has 1 values"),
        (["steps=2", "samples=2"], "not both"),
        (["predcit"], "expected train or predict"),
        (["--config", "absent.json"], "absent.json"),
        (["train_data=null"], "train_data is not set"),
        (["train_data=data/demo/x.npy"], "python tools/demo_data.py"),
        (["valid_input=x.npy"], "valid_input needs train_input"),
        (["train_data=x.npy", "train_input=x.npy", "valid_data=x.npy"], "valid_input is not set"),
        (["train_data=x.npy", 'train_input={"path":"x.npy","rows":[0,2]}'], "pairs must agree"),
        (["markov_order=2"], "no file with 5 consecutive steps"),
        (["holes=0.5"], "holes needs train_input"),
        (["transform=log"], "has no log"),
        (['transform=["log","log"]'], "transform has 2 values"),
        (["predict"], "no checkpoint at runs/score/checkpoint.pt"),
    ],
)
def test_bad_input_exits_with_2_and_one_line_before_anything_is_written(rng, words, message):
    np.save("x.npy", rng.standard_normal((4, 8, 8)))
    write_config(score={"train_data": "x.npy"})
    error = call("train_score", *words, status=2).err
    assert message in error and error.count("\n") == 1
    assert sorted(os.listdir()) == ["config.json", "x.npy"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"mine": {"lr": 1,}}', "trailing comma"),
        ('{"mine": {"lr": 1, "lr": 2}}', "'lr' is given twice"),
        ('{"lr": 1}', "must map names to settings"),
        ('{"mine": {"script": "train_gan.py"}}', "is for train_gan.py"),
        ('{"mien": {}}', "the nearest is 'mien'"),
    ],
)
def test_a_bad_config_is_named(text, message):
    Path("config.json").write_text(text)
    assert message in call("train_score", "--experiment", "mine", status=2).err


@pytest.mark.parametrize(("name", "values"), json.loads((ROOT / "config.json").read_text()).items())
def test_a_shipped_experiment_is_valid_and_holds_only_what_differs(name, values):
    values = dict(values)
    cls = __import__(values.pop("script").removesuffix(".py")).Settings
    cls(**values)
    assert "members" not in values
    assert [key for key in values if json.dumps(getattr(cls, key)) == json.dumps(values[key])] == []


@pytest.mark.parametrize(
    "keys", [{"transform": "Log"}, {"steps": 1.5}, {"widths": [0]}, {"stesp": 1}, {"lr": "0.1"}]
)
def test_python_checks_settings_as_the_command_line_does(case, keys):
    script = __import__(case.module)
    with pytest.raises(common.InputError) as caught:
        script.Settings(**keys)
    assert call(case.module, **keys, status=2).err == f"error: {caught.value}\n"
    assert script.Settings(widths=np.array([4, 4]), run_dir=Path("a")).widths == (4, 4)


def test_a_resume_takes_the_checkpoint_then_the_experiment_then_the_command_line(rng):
    np.save("x.npy", rng.standard_normal((4, 8, 8)))
    tiny = {"train_data": "x.npy", "widths": [4], "steps": 1, "sigma_max": 80, "seed": 7}
    write_config(score=tiny | {"lr": 0.1, "weight_decay": 0.1, "warmup": 1, "members": 3})
    call("train_score")
    write_config(score={"train_data": "x.npy", "lr": 0.2, "weight_decay": 0.2})
    call("train_score", steps=2, lr=0.3)
    config = checkpoint("runs/score")["config"]
    expected = {"lr": 0.3, "weight_decay": 0.2, "warmup": 1, "sigma_max": 80, "members": None}
    assert {key: config[key] for key in expected} == expected
    write_config(score=tiny | {"widths": [8]})
    assert "widths is (8,), but was (4,)" in call("train_score", steps=3, status=2).err
    call("train_score", "predict", sample_steps=2)
    assert "widths is (8,)" in call("train_score", "predict", widths=[8], status=2).err


def test_predict_and_generate_take_a_key_from_the_same_place(rng):
    np.save("x.npy", x := rng.standard_normal((4, 1, 8, 8)))
    write_config(consistency={"train_data": "demo.npy", "factor": 8})
    call("train_consistency", train_data="x.npy", widths=[4], steps=1, factor=2)
    call("train_consistency", "predict", input="x.npy")
    y = train_consistency.generate(train_consistency.load("runs/consistency"), x)
    assert y.shape == (4, 1, 16, 16)
    np.testing.assert_array_equal(np.load("runs/consistency/prediction.npy"), y)


def test_best_is_judged_on_the_validation_data_of_this_launch(solo):
    shutil.copytree(solo.run_dir, "run")
    np.save("harder.npy", 5 * np.load(solo.settings["valid_data"]))
    solo.train(valid_data="harder.npy", steps=40, valid_every=40)
    assert metrics("run")[-1]["valid_loss"] > checkpoint(solo.run_dir)["best"]
    assert (
        checkpoint(solo.run_dir)["best"]
        < checkpoint("run")["best"]
        <= metrics("run")[-1]["valid_loss"]
    )
