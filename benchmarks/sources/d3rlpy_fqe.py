"""d3rlpy's FQE of a tabular policy on one log. ``benchmarks.sources.offline`` runs this in d3rlpy's own environment."""

import json
import sys
import time

import d3rlpy
import numpy as np
import torch

torch.set_num_threads(1)
d3rlpy.seed(0)
log, one_hot = np.load(sys.argv[1]), np.eye(64, dtype=np.float32)
began = time.perf_counter()
terminated = log["terminated"]
dataset = d3rlpy.dataset.MDPDataset(
    one_hot[log["observation"]], log["action"], log["reward"], terminated, log["truncated"] & ~terminated, action_size=4
)
# FQE takes its target as a d3rlpy algorithm, so the table stands in for one's network.
target, greedy = d3rlpy.algos.DQNConfig().create(), torch.tensor(log["greedy"])
target.build_with_dataset(dataset)
target.impl.inner_predict_best_action = lambda observations: greedy[observations.argmax(dim=1)]
# The defaults, but for a target network that is refreshed often enough for values to reach the start.
fqe = d3rlpy.ope.DiscreteFQE(target, d3rlpy.ope.FQEConfig(target_update_interval=30))
fqe.fit(dataset, 10_000, 10_000, show_progress=False, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
value = float(fqe.predict_value(one_hot[:1], log["greedy"][:1])[0])
print(json.dumps([value, time.perf_counter() - began]))
