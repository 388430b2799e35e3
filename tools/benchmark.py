"""Measure what is too slow, or too dependent on the machine, for a test.

    python tools/benchmark.py throughput --json speed.json

Speed, on random data of each experiment's shape:
    throughput   each script beside a plain loop, and beside a large matrix product
    published    the same at the published widths; `throughput` includes it on a GPU
    gpu          the published sizes in bf16 and fp16, compiled and not, to a resume and predict
    pipeline     the share of a step spent waiting for crops from large files
    loading      samples a second that one core can read, beside the first release
    ranks        two one-thread ranks beside one
    activations  the peak memory of a step on 128³, with and without checkpointing
    memory       training's anonymous memory against the size of the data
    tools        the same for convert, debias and evaluate

Beside the first release, on the demo data:
    sooner       time to its held-out error

Beside other libraries, from the `bench` extra:
    quality      time to a validation error, beside diffusers and MONAI
    sampling     network evaluations for the right spectrum, beside Euler-Maruyama and Azula
    darcy        fields_darcy, beside neuraloperator's FNO

Skill:
    wiener       a trained posterior against the exact one
    shells       the runs of `score`, on new simulations: the amplitude at each scale
    rain         the runs consistency_mrms and score_mrms, side by side
    boxes        the run `fields` on 128³ and 256³: memory, time and seams
    superres     the runs fields_superres*, side by side
    t2m          fields_t2m with a discriminator and without, beside bicubic interpolation
    spread       the downscalers' runs on real data: CRPS, spectra and spread/skill
    bands        the runs of train_gan.py, beside regression and boosting (the `bench` extra)
    disagree     writes the data of gan_disagreeing
    shortcuts    the runs score and score_mrms, sampled with few evaluations and with many

Conditioning:
    iberia       the runs fields_iberia and score_iberia, beside analogues and regression
    correction   the Iberian study's corrected temperatures: their monthly bias, and their warming
    cosmologies  the runs fields_cosmologies*, beside the Zel'dovich approximation
    holes        a posterior with holes in its input, against the exact one
    finetune     init_from, beside training from scratch
    hourly       the run score_t2m_hourly, beside the first release's score_t2m
    geography    consistency_t2m, with its maps and without

Run it beside config.json. The figures go to standard output, as JSON. Those of memory need Linux.
"""

import argparse
import contextlib
import functools
import json
import platform
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

sys.path[:0] = map(str, Path(__file__).resolve().parents[:2])  # the tools, and common
from benchmarks.conditioning import cosmologies, darcy, finetune, geography, holes, hourly
from benchmarks.ensembles import spread
from benchmarks.gpu import gpu
from benchmarks.iberia import correction, iberia
from benchmarks.memory import activations, memory, tools
from benchmarks.peers import quality, sampling, shortcuts
from benchmarks.sensors import bands, disagree
from benchmarks.skill import boxes, rain, shells, superres, t2m, wiener
from benchmarks.sooner import sooner
from benchmarks.speed import loading, pipeline, published, ranks, throughput
from common import exit_on_bad_input, expand


def hardware() -> dict[str, Any]:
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
    speed = (throughput, published, gpu, pipeline, loading, ranks, activations, memory, tools)
    beside = (sooner, quality, sampling, shortcuts, darcy)
    skill = (wiener, shells, rain, boxes, superres, t2m, spread, bands, disagree)
    conditioned = (iberia, correction, cosmologies, holes, finetune, hourly, geography)
    every: Any = (*speed, *beside, *skill, *conditioned)
    benchmarks = {each.__name__: each for each in every}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=benchmarks, metavar="NAME")
    parser.add_argument("--json", type=expand, help="write the figures here too")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="for gpu alone")
    args = parser.parse_args()
    benchmarks["gpu"] = functools.partial(gpu, device=args.device)
    with (
        exit_on_bad_input(),
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(sys.stderr),
    ):
        measured = benchmarks[args.name](Path(folder)) | {"hardware": hardware()}
    figures = json.dumps(measured, indent=2, default=float)
    print(figures)
    if args.json:
        args.json.write_text(figures + "\n")


if __name__ == "__main__":
    main()
