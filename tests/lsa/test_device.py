"""The ensemble's arithmetic on a simulated GPU, which computes on the CPU but keeps CUDA's rules on mixing devices."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from sb3_obi import merge
from tests.helpers import STATED, fed, lake_data, lake_evaluator


class OnGpu(torch.Tensor):
    """Marks a tensor as being on the simulated GPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __deepcopy__(self, memo):
        return self.clone()


class SimulatedGpu(TorchFunctionMode):
    """Stands in for the device "cuda", and notes the names of the functions that ran on it."""

    def __init__(self):
        super().__init__()
        self.ran = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, leaves = function.__name__, tree_leaves((args, kwargs or {}))
        on_gpu = [isinstance(each, OnGpu) for each in leaves if isinstance(each, torch.Tensor) and each.ndim]
        devices = [each for each in leaves if isinstance(each, str) and each in ("cpu", "cuda")]
        if name in ("numpy", "__array__"):
            assert not any(on_gpu) or (kwargs or {}).get("force"), "a GPU tensor cannot become an array"
        elif name not in ("to", "__getitem__"):
            assert len(set(on_gpu)) <= 1, f"{name} mixes devices"
        if any(on_gpu):
            self.ran.add(name)
        ends_on_gpu = devices == ["cuda"] if devices else name != "cpu" and any(on_gpu[-1:] if name == "to" else on_gpu)
        args, kwargs = tree_map(lambda each: "cpu" if _is_cuda(each) else each, (args, kwargs or {}))
        result = function(*args, **kwargs)
        return tree_map_only(
            torch.Tensor, lambda each: each.as_subclass(OnGpu if ends_on_gpu else torch.Tensor), result
        )


def _is_cuda(value):
    return isinstance(value, str) and value == "cuda"


@pytest.mark.parametrize(
    "settings",
    [
        STATED,
        {},
        {"gamma": 1, "horizon": 20},
        {"target": "optimal", "n_bootstrap": 10},
        {"estimand": "fixed_point", "features": lambda states: np.eye(16)[states]},
    ],
    ids=["stated", "corrected", "horizon", "optimal", "features"],
)
def test_the_replicates_are_worked_out_on_the_device(settings, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    data = lake_data(5000)
    data = replace(data, rewards=data.rewards + np.random.default_rng(0).normal(size=len(data)))
    cpu = fed(lake_evaluator(**settings), data)
    with SimulatedGpu() as device:
        gpu = fed(lake_evaluator(device="cuda", **settings), data)
        estimate, ensemble, merged = gpu.estimate(), gpu.ensemble(), merge([gpu]).estimate()
    assert {"matmul", "__matmul__"} & device.ran
    assert isinstance(ensemble, OnGpu)
    np.testing.assert_allclose(estimate.replicates, cpu.estimate().replicates, atol=1e-9)
    np.testing.assert_allclose(ensemble, cpu.ensemble(), atol=1e-9)
    np.testing.assert_allclose(merged.replicates, merge([cpu]).estimate().replicates, atol=1e-9)
