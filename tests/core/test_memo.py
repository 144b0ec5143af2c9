"""What is remembered to save time is never stale."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.noise import NormalActionNoise, VectorizedActionNoise

from sb3_obi import Evaluator, ModelPolicy, PolicyEvaluationCallback
from sb3_obi.callbacks import watch
from sb3_obi.common import spaces
from sb3_obi.core.memo import Memo
from sb3_obi.core.numbering import Numbering
from sb3_obi.policies.base import Context
from sb3_obi.policies.sb3.acting import ActingPolicy
from tests.helpers import Hook, quick_ppo, small

N = 40


def target_and_steps(policy):
    both = policy.spaces
    return Evaluator(*both, policy).targets["target"], *(spaces.examples(space, N) for space in both)


def assert_as_afresh(target, observations, actions, context):
    memory = dict(context.memory)
    afresh = replace(target, memo=Memo()).log_probs(observations, actions, replace(context, memory=memory))
    np.testing.assert_allclose(target.log_probs(observations, actions, context), afresh, atol=1e-5)
    assert memory.keys() == context.memory.keys()


def test_keys_keep_their_numbers_as_the_table_grows():
    numbering, keys = Numbering(), np.random.default_rng(0).integers(-5000, 5000, 20_000) * 2**40
    numbers = np.concatenate([numbering(part)[0] for part in np.array_split(keys, 50)])
    firsts = dict.fromkeys(keys.tolist())
    np.testing.assert_array_equal(np.array(list(firsts))[numbers], keys)


def test_each_row_is_worked_out_once():
    memo, asked = Memo(), []
    signs = np.array([[1, 1], [-1, -1], [1, -1], [-1, 1], [1, 1]], float)

    def results(inputs):
        return memo.by_row([inputs], lambda rows: asked.extend(inputs[rows]) or inputs[rows] @ [1, 2])

    np.testing.assert_array_equal(results(signs[:2]), [3, -3])
    with pytest.raises(ZeroDivisionError):
        Memo().by_row([signs], lambda rows: 1 / 0)
    np.testing.assert_array_equal(results(signs), signs @ [1, 2])
    assert len(asked) == 4
    with pytest.raises(ZeroDivisionError):
        memo.by_row([2 * signs], lambda rows: 1 / 0)
    np.testing.assert_array_equal(results(2 * signs), signs @ [2, 4])


@pytest.mark.parametrize("algorithm", [PPO, RecurrentPPO])
def test_a_change_of_weights_is_seen(algorithm):
    model = algorithm("MlpPolicy" if algorithm is PPO else "MlpLstmPolicy", "CartPole-v1", **small())
    target, *steps = target_and_steps(ModelPolicy(model))
    for _ in range(2):
        with target.memo.held():
            assert_as_afresh(target, *steps, Context(None, np.arange(N), np.ones(N, bool)))
        model.policy.action_net.bias.data[0] += 1
        assert target.stamp() == replace(target, memo=Memo()).stamp()


def test_memory_and_episode_starts_count():
    model = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, **small())
    model.policy.action_net.weight.data *= 100
    target, *steps = target_and_steps(ModelPolicy(model))
    with target.memo.held():
        for length in (3, 7, 7):
            context = Context(None, np.zeros(N, int), np.arange(N) % length == 1)
            assert_as_afresh(target, *steps, context)
            assert_as_afresh(target, *steps, context)


def test_masks_and_each_envs_noise_count():
    noise = VectorizedActionNoise(NormalActionNoise(np.zeros(1), np.ones(1)), 2)
    noise.noises[1] = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    noisy = TD3("MlpPolicy", "Pendulum-v1", action_noise=noise, buffer_size=1, learning_starts=0, **small())
    masked = MaskablePPO("MlpPolicy", gym.make("CartPole-v1"), **small())
    for policy, contexts in (
        (ActingPolicy(noisy), [Context(None, np.full(N, env)) for env in range(2)]),
        (ModelPolicy(masked), [Context(np.tile([True, allowed], (N, 1))) for allowed in (True, False)]),
    ):
        target, *steps = target_and_steps(policy)
        with target.memo.held():
            for context in contexts:
                assert_as_afresh(target, *steps, context)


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
    monkeypatch.setattr(watch, "_NETWORK_POLICIES", ())
    np.testing.assert_allclose(remembered, reports(), rtol=1e-5)
