"""``device="cuda"`` against the CPU, and the callback on models that train on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC

from sb3_obi import EvalCallback, Evaluator, ModelPolicy, PolicyEvaluationCallback, evaluate, exact_value, merge
from tests.estimators.test_model import LIMIT, SPACES, Steer, plain, played
from tests.helpers import LAKE, Coin, Drift, drift_data, drift_evaluator, fed, lake_data, lake_evaluator

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ("cpu", "cuda")


@pytest.mark.parametrize("settings", [{}, {"estimand": "fixed_point"}, {"trace_decay": 0.5}, {"interval": "plugin"}])
def test_dense_features_agree(settings):
    cpu, gpu = (fed(drift_evaluator(Coin(0.55), device=each, **settings), drift_data(1000, 0.5, 0)) for each in DEVICES)
    expected = cpu.estimate()
    for estimate in (gpu.estimate(), merge([gpu]).estimate()):
        assert estimate.value == pytest.approx(expected.value, abs=0.01 * expected.width)
        assert estimate.width == pytest.approx(expected.width, rel=0.15)
    assert settings.get("interval") or gpu.ensemble().is_cuda


@pytest.mark.parametrize("settings", [{}, {"gamma": 1, "horizon": 100}, {"target": "optimal"}])
def test_the_counts_agree(settings):
    data = lake_data(20_000)
    data = replace(data, rewards=data.rewards + np.random.default_rng(0).normal(size=len(data)))
    cpu, gpu = (fed(lake_evaluator(device=each, **settings), data) for each in DEVICES)
    np.testing.assert_allclose(gpu.estimate().replicates, cpu.estimate().replicates, atol=1e-9)
    np.testing.assert_allclose(gpu.ensemble().cpu(), cpu.ensemble(), atol=1e-9)


def test_the_learned_model_agrees(tmp_path):
    log = played(plain, Coin(), 300, np.random.default_rng(0))[0]
    truth = played(plain, Steer(0.5), 100_000, np.random.default_rng(1))[1].mean()
    keywords = {"gamma": 1, "horizon": LIMIT, "seed": 0, "confidence_level": 0.999}
    cpu, gpu = (
        fed(Evaluator(*SPACES.values(), Steer(0.5), estimator="model", device=each, **keywords), log)
        for each in DEVICES
    )
    expected, estimate = cpu.estimate(), gpu.estimate()
    assert (estimate.estimator, estimate.bounded, truth in estimate) == ("model", True, True)
    assert (estimate.value, estimate.width) == pytest.approx((expected.value, expected.width), abs=0.1 * expected.width)
    gpu.save(tmp_path / "file")
    assert Evaluator.load(tmp_path / "file", Steer(0.5)).estimate().value == pytest.approx(estimate.value)


def images():
    return Drift(
        Box(0, 255, (36, 36, 1), np.uint8), lambda x: np.full((36, 36, 1), np.clip(128 + 30 * x, 0, 255), np.uint8)
    )


@pytest.mark.filterwarnings("ignore:You are trying to run")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("algorithm", "policy", "make_env", "options"),
    [
        (PPO, "MlpPolicy", lambda: "CartPole-v1", {"n_steps": 1024, "n_epochs": 2}),
        (PPO, "CnnPolicy", images, {"n_steps": 1024, "n_epochs": 1}),
        (RecurrentPPO, "MlpLstmPolicy", Drift, {"n_steps": 1024, "n_epochs": 1}),
        (DQN, "MlpPolicy", lambda: "CartPole-v1", {}),
        (SAC, "MlpPolicy", lambda: "Pendulum-v1", {"train_freq": 16}),
    ],
    ids=["PPO", "images", "recurrent", "DQN", "SAC"],
)
def test_training_on_a_gpu_is_judged_and_left_alone(algorithm, policy, make_env, options, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    callback = PolicyEvaluationCallback(
        {"a": "current", "b": "greedy"}, eval_env="auto", eval_steps=1200, device=device
    )
    alone, watched = (
        algorithm(policy, make_env(), seed=0, device="cuda", **options).learn(3072, callback=each).policy.state_dict()
        for each in (None, callback)
    )
    assert all(weights.is_cuda and torch.equal(weights, watched[name]) for name, weights in alone.items())
    assert all(estimate.bounded for estimate in callback.history[-2:] + callback.return_history[-3:])
    assert "its own" not in (callback.history[-2].caveat or "")


@pytest.mark.filterwarnings("ignore:You are trying to run")
def test_a_model_on_a_gpu_has_its_true_value(tmp_path):
    callback = PolicyEvaluationCallback(confidence_level=0.999, seed=0)
    keeper = EvalCallback(PPO("MlpPolicy", LAKE).get_env(), eval_freq=2048, best_model_save_path=tmp_path, verbose=0)
    model = PPO("MlpPolicy", LAKE, seed=0, device="cuda").learn(4096, callback=[callback, keeper])
    truth = exact_value(LAKE, ModelPolicy(model))
    for estimate in (callback.estimate(), evaluate(ModelPolicy(model), LAKE, n_steps=5000, confidence_level=0.999)):
        assert (truth in estimate, estimate.bounded) == (True, True)
    assert (tmp_path / "best_model.zip").exists()
