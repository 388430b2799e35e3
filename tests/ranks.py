"""Several commands of one script in a single torchrun launch, as starting ranks is the slow part.

    torchrun ranks.py MODULE LOSS '[[WORD, ...], ...]'

The word POISON makes rank 1's third loss NaN. Each rank reports the weights that it ends with.
"""

import collections
import importlib
import itertools
import json
import math
import os
import sys
from unittest import mock

import torch
from torch.utils._pytree import tree_map

module, loss_name, commands = sys.argv[1:]
script = importlib.import_module(module)
loss = getattr(script, loss_name)
rank = int(os.environ["RANK"])
distribute = script.distribute


def poisoned(*args, **kwargs):
    factor = math.nan if torch.is_grad_enabled() and next(calls) == 3 and rank == 1 else 1
    return tree_map(lambda term: term * factor, loss(*args, **kwargs))


def watched(cfg, job, network):
    networks[f"{cfg.run_dir}.rank{rank}"].append(network)
    return distribute(cfg, job, network)


for words in json.loads(commands):
    calls = itertools.count(1)
    networks = collections.defaultdict(list)
    sys.argv = [f"{module}.py", *(word for word in words if word != "POISON")]
    with (
        mock.patch.object(script, loss_name, poisoned if "POISON" in words else loss),
        mock.patch.object(script, "distribute", watched),
    ):
        script.main()
    for path, held in networks.items():
        torch.save([network.state_dict() for network in held], path)
