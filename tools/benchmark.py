"""Measure what is too slow, or too dependent on the machine, for a test.

    python tools/benchmark.py throughput --json speed.json

Speed, on random data of each experiment's shape:
    throughput   each script beside a plain loop, and beside a large matrix product
    published    the same at the published widths; `throughput` includes it on a GPU
    gpu          the published sizes in bf16 and fp16, compiled and not, to a resume and predict
    pipeline     the share of a step spent waiting for crops from large files
    generating   repeated calls of `generate`, and the network's share of their time
    loading      samples a second that one core can read
    ranks        two one-thread ranks beside one
    activations  the peak memory of a step on 128³, with and without checkpointing
    memory       training's anonymous memory against the size of the data
    tools        the same for convert, debias and evaluate

Beside other libraries, from the `bench` extra:
    quality      time to a validation error, beside diffusers and MONAI
    sampling     the spectrum's error after few network passes, beside Azula's solvers
    darcy        fields_darcy, beside neuraloperator's FNO

Skill:
    wiener       a trained posterior against the exact one
    shells       the runs of `score`, on new simulations: the amplitude at each scale
    rain         the runs consistency_mrms and score_mrms, side by side
    boxes        the run `fields` on 128³ and 256³: memory, time and seams
    eulerian     the experiment `fields`, with the density's loss and without
    superres     the runs fields_superres*, side by side
    t2m          fields_t2m with a discriminator and without, beside bicubic interpolation
    spread       the downscalers' runs on real data: CRPS, spectra and spread/skill
    calibration  those of fields_t2m and consistency_mrms, before and after calibrate.py
    rivals       a ridge for fields_t2m's task, and dressed interpolation for fields_mrms's
    warmer       fields_t2m's method on a regional model's warmer climate, beside that ridge
    colours      whether the bands of super-resolved images vary together
    flow         the run fields_flow: its error at step 10, and its climate after 500 steps
    flames       the same for the Kuramoto-Sivashinsky equation, which it simulates and learns
    atlantic     a ridge for the forecasts of fields_atlantic
    gaps         trains score_gaps, and scores the cloudy cells that it fills
    observing    hourly temperature from daily means and from stations, by the run score_t2m
    bands        the runs of train_gan.py, beside regression and boosting (the `bench` extra)
    disagree     writes the data of gan_disagreeing
    instrument   gan_disagreeing, through an instrument of another form than it fits

Conditioning:
    iberia       fields_iberia on four folds, calibrated, beside analogues and regression
    diffusion    score_iberia on the first of those folds
    correction   debias.py's monthly bias of temperature, on winters that it was not fitted to
    cosmologies  the runs fields_cosmologies*, beside the Zel'dovich approximation
    holes        a posterior with holes in its input, against the exact one
    finetune     init_from, beside training from scratch
    hourly       the run score_t2m_hourly, beside the run score_t2m
    geography    consistency_t2m, with its maps and without

Run it beside config.json. The figures go to standard output, as JSON. Those of memory need Linux.
"""

import argparse
import contextlib
import importlib
import json
import platform
import re
import sys
import tempfile
from pathlib import Path

import torch

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    __package__ = "tools"
from common import Json, exit_on_bad_input, expand

from .conversion.owned import require_own

FILES = {  # of benchmarks/, each with its benchmarks
    "speed": ("throughput", "published", "gpu", "generating"),
    "loading": ("pipeline", "loading"),
    "scaling": ("ranks",),
    "memory": ("activations", "memory", "tools"),
    "peers": ("quality", "sampling"),
    "skill": ("wiener", "shells", "rain", "boxes", "eulerian", "superres", "t2m"),
    "ensembles": ("spread", "calibration", "observing", "rivals", "warmer", "colours"),
    "stepping": ("flow", "flames", "atlantic", "gaps"),
    "sensors": ("bands", "disagree", "instrument"),
    "iberia": ("iberia", "diffusion", "correction"),
    "conditioning": ("cosmologies", "holes", "finetune", "hourly", "geography", "darcy"),
}
PACKAGE = "benchmarks"
if __package__ == "field_emulator_tools":  # installed, they lie in it and still call it `tools`
    PACKAGE = f"{__package__}.benchmarks"
    sys.modules["tools"] = sys.modules[__package__]


def hardware() -> Json:
    listing = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", listing.read_text() if listing.exists() else "")
    return {
        "cpu": models[0] if models else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cpu_bf16": torch.cpu._is_avx512_bf16_supported(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
    }


def main() -> None:
    files = {name: file for file, names in FILES.items() for name in names}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=files, metavar="NAME")
    parser.add_argument("--json", type=expand, help="write the figures here too")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="for gpu alone")
    args = parser.parse_args()
    options = {"device": args.device} if args.name == "gpu" else {}
    with (
        exit_on_bad_input(),
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(sys.stderr),
    ):
        if args.json:
            require_own(args.json, rb'"hardware": ', "a benchmark")
        benchmark = getattr(importlib.import_module(f"{PACKAGE}.{files[args.name]}"), args.name)
        measured = benchmark(Path(folder), **options) | {"hardware": hardware()}
    figures = json.dumps(measured, indent=2, default=float)
    print(figures)
    if args.json:
        args.json.write_text(figures + "\n")


if __name__ == "__main__":
    main()
