"""Several commands of one script in a single torchrun launch, as starting ranks is the slow part.

    torchrun ranks.py MODULE LOSS '[[WORD, ...], ...]'

The word POISON makes rank 1's third loss NaN. Each rank reports the weights that it ends with.
"""

import importlib
import itertools
import json
import math
import os
import sys
from unittest import mock

import torch
from torch.utils._pytree import tree_map

import common

module, loss_name, commands = sys.argv[1:]
script = importlib.import_module(module)
loss = getattr(script, loss_name)
rank = int(os.environ["RANK"])
finish_step = common.Run.finish_step


def poisoned(*args, **kwargs):
    factor = math.nan if torch.is_grad_enabled() and next(calls) == 3 and rank == 1 else 1
    return tree_map(lambda term: term * factor, loss(*args, **kwargs))


def reporting(run, scores):
    networks = {k: v.state_dict() for k, v in run.state.items() if isinstance(v, torch.nn.Module)}
    torch.save(networks, f"{run.cfg.run_dir}.rank{rank}")
    finish_step(run, scores)


for words in json.loads(commands):
    calls = itertools.count(1)
    sys.argv = [f"{module}.py", *(word for word in words if word != "POISON")]
    with (
        mock.patch.object(script, loss_name, poisoned if "POISON" in words else loss),
        mock.patch.object(common.Run, "finish_step", reporting),
    ):
        script.main()
