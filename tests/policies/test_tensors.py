"""Tensors that torch and SB3 take, and NumPy does not."""

import pytest
import torch
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_obi import PolicyEvaluationCallback, evaluate, optimal_q_table
from tests.helpers import LAKE, assert_same, quick_ppo

Q = torch.tensor(optimal_q_table(LAKE))


@pytest.mark.parametrize("buffer", [torch.ones(4).bfloat16(), torch.eye(4).to_sparse(), torch.ones(4).expand(4, 4)])
def test_a_network_may_hold_any_buffer(buffer):
    class Extractor(FlattenExtractor):
        def __init__(self, space):
            super().__init__(space)
            self.register_buffer("extra", buffer)

    model = quick_ppo("CartPole-v1", policy_kwargs={"features_extractor_class": Extractor})
    model.learn(256, callback := PolicyEvaluationCallback())
    assert callback.history[0].bounded


@pytest.mark.parametrize("table", [torch.nn.Parameter(Q), torch.eye(4)[Q.argmax(dim=1)].bfloat16()])
def test_a_q_table_may_be_any_tensor(table):
    assert evaluate(table, LAKE, n_steps=2000).value == evaluate(Q.numpy(), LAKE, n_steps=2000).value


@pytest.mark.parametrize("keywords", [{}, {"trace_decay": 0.5}])
def test_torchs_default_device_is_not_ours(keywords):
    with torch.device("meta"):
        estimate = evaluate(Q.numpy(), LAKE, n_steps=2000, **keywords)
    assert_same(estimate, evaluate(Q.numpy(), LAKE, n_steps=2000, **keywords))
