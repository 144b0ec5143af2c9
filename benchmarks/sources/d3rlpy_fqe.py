"""d3rlpy's FQE of a table's or a network's policy on one log. Other benchmarks run this in d3rlpy's own environment."""

import json
import sys
import time

import d3rlpy
import numpy as np
import torch

torch.set_num_threads(1)
d3rlpy.seed(0)
log = dict(np.load(sys.argv[1]))
is_table, is_discrete = "greedy" in log, log["action"].dtype.kind == "i"
tensors = {name: torch.tensor(array) for name, array in log.items() if name.startswith(("weight", "bias", "greedy"))}


def act(inputs):
    if is_table:
        return tensors["greedy"][inputs.argmax(dim=1)]
    for k in range(3):
        inputs = torch.nn.functional.linear(
            inputs.tanh() if k else inputs, tensors[f"weight_{k}"], tensors[f"bias_{k}"]
        )
    return inputs.argmax(dim=1) if is_discrete else inputs.clamp(-2, 2)


began = time.perf_counter()
observations = np.eye(64, dtype=np.float32)[log["observation"]] if is_table else log["observation"]
terminated, ends = log["terminated"], log["terminated"] | log["truncated"]
sizes = {"action_size": int(log["action"].max()) + 1} if is_discrete else {}
dataset = d3rlpy.dataset.MDPDataset(observations, log["action"], log["reward"], terminated, ends & ~terminated, **sizes)
# FQE takes its target as a d3rlpy algorithm, so ours stands in for one's network.
target = (d3rlpy.algos.DQNConfig() if is_discrete else d3rlpy.algos.DDPGConfig()).create()
target.build_with_dataset(dataset)
target.impl.inner_predict_best_action = act
# The defaults, but for a target network that is refreshed often enough for values to reach the start.
fqe = (d3rlpy.ope.DiscreteFQE if is_discrete else d3rlpy.ope.FQE)(
    target, d3rlpy.ope.FQEConfig(target_update_interval=30)
)
fqe.fit(dataset, 10_000, 10_000, show_progress=False, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
starts = observations[np.append(True, ends[:-1])]
value = float(fqe.predict_value(starts, act(torch.tensor(starts)).numpy()).mean())
print(json.dumps([value, time.perf_counter() - began]))
