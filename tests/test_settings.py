import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from launch import ROOT, call

import common
from train_score import Settings


@pytest.fixture
def parse(monkeypatch):
    def parse(*words):
        monkeypatch.setattr(sys, "argv", ["train_score.py", *map(str, words)])
        return common.parse_command_line(Settings, "train_score.py", "")

    return parse


def write_config(**experiments):
    Path("config.json").write_text(json.dumps(experiments))


def test_the_command_line_beats_the_experiment_which_beats_the_defaults(parse):
    write_config(score={"lr": 0.5}, other={"lr": 0.25, "seed": 3, "widths": [4, 4, 4]})
    assert parse() == ("train", Settings(lr=0.5, run_dir="runs/score"))
    command, cfg = parse("predict", "widths=[8]", "--experiment", "other", "input=a=b $(c).npy")
    assert command == "predict"
    assert cfg == Settings(lr=0.25, seed=3, widths=(8,), input="a=b $(c).npy", run_dir="runs/other")


@pytest.mark.parametrize(
    ("word", "steps"),
    [("steps=1e4", 10_000), ("steps=2Ki", 2048), ("samples=15Mi", 15 * 2**16), ("samples=17", 2)],
)
def test_the_length_of_a_run_can_be_overridden_either_way(parse, word, steps):
    for length in ({"steps": 7}, {"samples": "1Mi"}):
        write_config(score=length)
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
        (["widths=[]"], "widths is empty"),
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
        (["train_input=x.npy", "valid_data=x.npy"], "both valid_data and valid_input"),
        (['train_input={"path":"x.npy","rows":[0,2]}'], "pairs must agree"),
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
    common.build(cls, values)
    assert "members" not in values
    assert [key for key in values if json.dumps(getattr(cls, key)) == json.dumps(values[key])] == []
