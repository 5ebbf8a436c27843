"""One rank of two: trains under each framework's DDP, and writes what it ended with."""

import json
import os
import sys
from pathlib import Path

from integrations import lightning_toys, transformers_toys
from lightning.pytorch.loggers import MLFlowLogger

import trackstop as ts
from trackstop.integrations import lightning, transformers

name, uri, folder = sys.argv[1:]
rank = int(os.environ["RANK"])
options = {"stop": ts.EarlyStopping(2), "experiment": name, "register": name}
# Rank 0 alone would never stop. The mean is 1.0, 0.5, 0.6, 0.7.
curve = [[1.0, 0.5, 0.4, 0.3, 0.2], [1.0, 0.5, 0.8, 1.1, 1.4]][rank]


def outcome(callback, weight, scored):
    result = callback.result
    return [result.reason, result.run_id, result.version, weight.tolist(), scored[1].tolist()]


module, first = lightning_toys.Doubling(curve), lightning.TrackstopCallback(**options)
logger = MLFlowLogger(name, tracking_uri=uri)
lightning_toys.fit(module, first, strategy="ddp", devices=2, logger=logger)

second = transformers.TrackstopCallback(**options)
built = transformers_toys.trainer(folder, curve, second, ddp_backend="gloo")
built.train()

outcomes = [
    outcome(first, module.net.weight, module.scored),
    outcome(second, built.model.linear.weight, built.scored),
]
Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
