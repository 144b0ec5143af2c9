"""Cached ratios are never stale."""

from dataclasses import replace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.noise import NormalActionNoise, VectorizedActionNoise

from sb3_obi import Evaluator, ModelPolicy, PolicyEvaluationCallback, Transitions
from sb3_obi.callbacks import training_evaluator
from sb3_obi.common import spaces
from sb3_obi.core.ratio_cache import RatioCache
from sb3_obi.policies.sb3.acting import ActingPolicy
from tests.helpers import Hook, quick_ppo, small

N = 40


def target_and_steps(policy):
    observations, actions = (spaces.examples(space, N) for space in policy.spaces)
    ended = np.zeros(N, bool)
    steps = Transitions(observations, actions, np.zeros(N), observations, ended, ended, np.full(N, -1.0))
    target = replace(Evaluator(*policy.spaces, policy).targets["target"], cache=RatioCache())
    return target, replace(steps.checked(*policy.spaces), times=np.arange(N))


def assert_as_afresh(target, batches):
    """The batches must have different ratios, so that a stale result would show."""
    afresh = [replace(target, cache=None).ratios_of_parts([steps]) for steps in batches]
    assert len({ratios.tobytes() for ratios in afresh}) == len(batches)
    for _ in range(2):
        np.testing.assert_array_equal([target.ratios_of_parts([steps]) for steps in batches], afresh)


@pytest.mark.parametrize("algorithm", [PPO, RecurrentPPO])
def test_a_network_is_run_again_only_once_its_weights_change(algorithm):
    model = algorithm("MlpPolicy" if algorithm is PPO else "MlpLstmPolicy", "CartPole-v1", **small())
    target, steps = target_and_steps(ModelPolicy(model))
    first = target.ratios_of_parts([steps])
    with mock.patch.object(ModelPolicy, "log_prob", side_effect=AssertionError):
        np.testing.assert_array_equal(target.ratios_of_parts([steps[:]]), first)
    model.policy.action_net.bias.data[0] += 1
    assert (target.ratios_of_parts([steps]) != first).all()


def test_episode_starts_count_for_a_policy_with_memory():
    model = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, **small())
    target, steps = target_and_steps(ModelPolicy(model))
    assert_as_afresh(target, [replace(steps, times=np.arange(N) % length) for length in (3, 7)])


def test_each_envs_noise_counts():
    noise = VectorizedActionNoise(NormalActionNoise(np.zeros(1), np.ones(1)), 2)
    noise.noises[1] = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    model = TD3("MlpPolicy", "Pendulum-v1", action_noise=noise, buffer_size=1, learning_starts=0, **small())
    target, steps = target_and_steps(ActingPolicy(model))
    assert_as_afresh(target, [replace(steps, envs=np.full(N, env)) for env in range(2)])


def test_masks_and_the_behaviours_chances_count():
    target, steps = target_and_steps(ModelPolicy(MaskablePPO("MlpPolicy", gym.make("CartPole-v1"), **small())))
    masked = replace(steps, masks=np.tile([True, False], (N, 1)))
    assert_as_afresh(target, [steps, masked, replace(steps, log_probs=steps.log_probs - 1)])


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", "obi/FrozenLake4x4-v0"])
def test_the_callback_reports_as_it_would_without(env, monkeypatch):
    def reports():
        other = quick_ppo(env)

        def alter(timestep):
            other.policy.action_net.bias.data[0] += 0.2 * (timestep == 700)

        callback = PolicyEvaluationCallback({"own": "current", "other": ModelPolicy(other)}, 256, seed=0)
        quick_ppo(env).learn(1280, callback=[callback, Hook(alter)])
        return [(each.value, each.lower, each.upper) for each in callback.history + callback.return_history]

    remembered = reports()
    monkeypatch.setattr(training_evaluator, "_NETWORK_POLICIES", ())
    np.testing.assert_allclose(remembered, reports(), rtol=1e-5)
