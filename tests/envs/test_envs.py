import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.utils.env_checker import check_env
from scipy import stats
from stable_baselines3.common.env_checker import check_env as sb3_check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_obi import EpsilonGreedy, TabularPolicy, exact_value, optimal_q_table, q_learning
from tests.helpers import LAKE, SEPSIS

IDS = [LAKE, "obi/FrozenLake8x8-v0", SEPSIS]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.448630, -0.792574, -0.799472, -0.440241, -0.092941]),
        ({"corrected_glucose": True}, [0.779464, -0.739776, -0.740050, -0.436145, -0.092941]),
        ({"p_diabetes": 1, "observe_diabetes": True}, [0.590969, -0.882061, -0.721756, -0.347028, -0.274199]),
    ],
)
def test_sepsis_values(options, expected):
    """The expected values come from an independent build of the published model."""
    env = gym.make(SEPSIS, **options)
    q = optimal_q_table(env)
    policies = [q, EpsilonGreedy(q, 1), *(TabularPolicy(np.eye(8)[[action] * len(q)]) for action in (0, 4, 7))]
    np.testing.assert_allclose([exact_value(env, policy, 0.99) for policy in policies], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("env_id", "epsilon", "expected"),
    [(LAKE, 0, 0.542026), (LAKE, 1, 0.012356), (IDS[1], 0, 0.414640), (IDS[1], 1, 0.0011), (IDS[1], 0.2, 0.16367)],
)
def test_frozen_lake_values(env_id, epsilon, expected):
    assert type(gym.make(env_id).unwrapped) is FrozenLakeEnv
    assert exact_value(env_id, EpsilonGreedy(optimal_q_table(env_id), epsilon), 0.99) == pytest.approx(
        expected, abs=5e-6
    )


def test_sepsis_has_its_published_shape():
    env = gym.make(SEPSIS).unwrapped
    assert np.count_nonzero(env.initial_state_distrib) == 37
    assert sum(env.P[state][0] == [(1.0, state, 0.0, True)] for state in env.P) == 417
    np.testing.assert_allclose([sum(o[0] for o in env.P[s][a]) for s in env.P for a in range(8)], 1)


def test_sepsis_steps_follow_its_table():
    env = gym.make(SEPSIS, p_diabetes=1).unwrapped
    env.reset(seed=0)
    state, seen = env.s, []
    for _ in range(5000):
        env.s = state
        seen.append(env.step(5)[0])
    chances, successors, *_ = zip(*env.P[state][5], strict=True)
    assert stats.chisquare([seen.count(s - 720) for s in successors], np.multiply(chances, 5000)).pvalue > 1e-3


def test_hidden_diabetes_mixes_the_two_models():
    q = optimal_q_table(SEPSIS)
    healthy, diabetic, mixed = (exact_value(gym.make(SEPSIS, p_diabetes=p), q) for p in (0, 1, 0.2))
    assert mixed == pytest.approx(0.8 * healthy + 0.2 * diabetic)
    with pytest.raises(ValueError, match="hides"):
        optimal_q_table(gym.make(SEPSIS, p_diabetes=0.2))


def test_sepsis_names_and_rendering():
    env = gym.make(SEPSIS, render_mode="ansi")
    state, _ = env.reset(seed=0)
    assert env.render() == env.unwrapped.state_name(state)
    assert env.unwrapped.action_name(6) == "antibiotics + ventilation"
    assert env.unwrapped.state_name(720 + np.ravel_multi_index((2, 1, 0, 4, 0, 1, 0), (3, 3, 2, 5, 2, 2, 2))) == (
        "diabetic, heart rate high, blood pressure normal, oxygen low, glucose very high; vasopressors"
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("env_id", "options"),
    [*((i, {}) for i in IDS), (SEPSIS, {"p_diabetes": 0.2}), (SEPSIS, {"p_diabetes": 0.2, "observe_diabetes": True})],
)
def test_both_checkers_pass(env_id, options):
    # FrozenLake draws with pygame, which is not a dependency.
    check_env(gym.make(env_id, **options).unwrapped, skip_render_check=env_id != SEPSIS)
    sb3_check_env(gym.make(env_id, **options))


@pytest.mark.slow
@pytest.mark.parametrize("env_id", IDS)
def test_ids_work_in_a_subprocess_that_imported_nothing(env_id):
    env = make_vec_env(f"sb3_obi:{env_id}", vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "spawn"})
    assert env.reset()[0] in env.observation_space
    env.close()


@pytest.mark.parametrize("env_id", IDS)
def test_q_learning_comes_close_to_optimal(env_id):
    assert exact_value(env_id, q_learning(env_id)) > 0.9 * exact_value(env_id, optimal_q_table(env_id))


def test_exact_value_needs_a_table():
    with pytest.raises(TypeError, match="transition table"):
        exact_value("CartPole-v1", np.zeros((2, 2)))
