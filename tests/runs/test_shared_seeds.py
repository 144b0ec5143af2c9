"""Policies play the same episodes, and few of them."""

import json

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_obi import EpsilonGreedy, Estimate, Policy, compare, evaluate, evaluate_policies, optimal_q_table, select_best
from sb3_obi.cli.commands import main
from sb3_obi.core.returns import Returns
from sb3_obi.core.settings import Settings
from sb3_obi.runs.contest import Contestant, race
from tests.helpers import LAKE, RUNS, Coin, Drift, assert_covers, assert_mostly, quick_ppo


class Balancer(Policy):
    """A deterministic CartPole controller, which is the worse for a larger ``lag``."""

    def __init__(self, lag):
        self.lag = lag

    def sample(self, observations, rng, context=None):
        return (observations[:, 2] - self.lag * observations[:, 3] > 0).astype(np.int64)

    def log_prob(self, observations, actions, context=None):
        return np.where(actions == self.sample(observations, None), 0, -np.inf)


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        lambda: make_vec_env("CartPole-v1", 3),
        lambda: make_vec_env("CartPole-v1", 3, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}),
    ],
)
def test_an_episode_depends_only_on_its_seed(env):
    alone, estimate = (evaluate(Balancer(0), each, n_episodes=10, gamma=1) for each in (gym.make("CartPole-v1"), env))
    np.testing.assert_array_equal(estimate.returns.values, alone.returns.values)
    assert estimate.n_transitions == alone.returns.values.sum() == 10 * estimate.value
    assert len(set(alone.returns.values)) > 3


class Scenarios(Drift):
    """Each reset moves on to the next, whatever the seed."""

    number = 0

    def reset(self, *, seed=None, options=None):
        self.number += 1
        return super().reset(seed=seed)

    def step(self, action):
        return self.show(0), self.number, True, False, {}


@pytest.mark.parametrize("options", [{}, {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}])
def test_an_env_is_reset_once_for_each_episode_and_left_ready(options):
    env = make_vec_env(Scenarios, 2, monitor_kwargs={"allow_early_resets": False}, **options)
    assert evaluate(Coin(), env, n_episodes=5).returns.values.tolist() == [1, 1, 2, 2, 3]
    assert env.step(np.zeros(2, int))[1].tolist() == [4, 3]
    env.close()


def test_the_budgets_are_kept():
    env = Monitor(gym.make("CartPole-v1"))
    evaluate_policies({"a": Balancer(0), "b": Coin()}, env, n_episodes=7)
    assert len(env.get_episode_rewards()) == 14
    assert evaluate(Balancer(0), env, n_steps=100, n_episodes=7).n_transitions == 100


@pytest.mark.parametrize("budget", [{"n_episodes": 30}, {"n_steps": 3000}])
@pytest.mark.parametrize("gamma", [0.99, 1])
def test_a_difference_is_as_narrow_as_a_paired_t_test(budget, gamma):
    a, b = evaluate_policies({"a": Coin(1), "b": Coin(0.9)}, Drift(), gamma=gamma, **budget).values()
    n = min(len(a.returns), len(b.returns))
    paired = stats.ttest_rel(a.returns.values[:n], b.returns.values[:n]).confidence_interval()
    assert 1 <= compare(a, b).width / (paired.high - paired.low) < 1.3
    assert compare(a, b).width < a.width / 3


@pytest.mark.slow
def test_paired_differences_cover():
    def difference(seed):
        estimates = evaluate_policies({"a": Coin(0.9), "b": Coin(0.6)}, Drift(ending=0.3), None, 200, seed, gamma=1)
        return compare(*estimates.values())

    assert_covers(Drift.value(0.9, 1, 0.3) - Drift.value(0.6, 1, 0.3), map(difference, range(RUNS)), 3)


def drawn(values):
    return Estimate.of_returns(Returns(values, 0), "drawn", Settings(1, 1), len(values))


def test_a_mishap_that_ten_episodes_may_lack_is_allowed_for():
    rng = np.random.default_rng(0)
    assert_covers(460, [drawn(np.where(rng.random(10) < 0.1, 100.0, 500.0)) for _ in range(RUNS)], 250)


def test_so_is_a_rare_episode_in_which_two_policies_part():
    rng, differences = np.random.default_rng(0), []
    for _ in range(RUNS):
        shared = rng.normal(0, 100, 10)
        differences.append(compare(drawn(shared + 100 * (rng.random(10) < 0.05) + rng.normal(size=10)), drawn(shared)))
    assert_covers(5, differences, 40)


def field(means, rng, spread=1.0):
    shared, own = 10 * rng.normal(size=1000), spread * rng.normal(size=(len(means), 1000))
    players = (lambda rows, k=k: ((means[k] + shared + own[k])[rows], np.ones(len(rows))) for k in range(len(means)))
    return {str(k): Contestant(play, 0) for k, play in enumerate(players)}


@pytest.mark.slow
def test_a_race_is_right_where_every_rival_is_just_too_bad():
    results = [
        race(field([-1.01, -1.01, 0, -1.01], np.random.default_rng(seed), 3), 1, 0.05, 1000) for seed in range(RUNS)
    ]
    assert not any(result.rivals for result in results)
    assert_mostly(result.leader == "2" for result in results)


def test_a_policy_that_often_crashes_does_not_win_on_its_first_episodes():
    def leader(rng):
        returns = rng.normal([[260], [210]], 20, (2, 1000))
        returns[0, rng.random(1000) < 0.2] = -100
        players = {str(k): Contestant(lambda rows, k=k: (returns[k, rows], np.ones(len(rows))), 0) for k in range(2)}
        return race(players, 0, 0.05, 200).leader

    assert_mostly(leader(np.random.default_rng(seed)) == "1" for seed in range(RUNS))


def test_losers_drop_out_early():
    fields = [field([0, -0.5, -30, -30], np.random.default_rng(seed)) for seed in range(10)]
    assert [race(each, 0, 0.05, 1000) for each in fields] == [("0", [], ["0"])] * 10
    n_near, n_far = (np.mean([len(each[name]) for each in fields]) for name in "12")
    assert 24 == n_far < n_near / 4 < n_near < 1000


def test_of_policies_that_never_fail_only_one_must_prove_it():
    contestants = {name: Contestant(lambda rows: (np.full(len(rows), 500.0),) * 2, 0) for name in "abc"}
    assert race(contestants, 25, 0.05, 1000) == ("a", [], ["a", "b", "c"])
    assert len(contestants["a"]) > 80 > 24 == len(contestants["b"])


def test_select_best_says_when_it_could_not_tell():
    q_table = optimal_q_table(LAKE)
    policies = {"worst": EpsilonGreedy(q_table, 1), "one": q_table, "same": q_table}
    unclear, clear = (select_best(policies, LAKE, tolerance, n_episodes=100) for tolerance in (0, 0.1))
    assert (unclear.rivals, clear.rivals, clear.order[-1]) == (["same"], [], "worst")
    assert unclear.contenders == ["one", "same"]
    assert "Raise tolerance" in str(unclear)
    assert "one is within 0.1 of the best, 95% sure" in str(clear)
    assert clear.n_steps < unclear.n_steps


def test_a_folder_of_checkpoints(tmp_path, capsys):
    model = quick_ppo(Drift())
    for steps, bias in ((900, 5), (1000, -5), (80, -5)):
        model.policy.action_net.bias.data[1] = bias
        model.save(tmp_path / f"model_{steps}_steps")
    found = select_best(tmp_path, Drift())
    assert (found.best, list(found.estimates)) == ("model_900_steps", [f"model_{n}_steps" for n in (80, 900, 1000)])

    for name, q_table in (("good", optimal_q_table(LAKE)), ("bad", -optimal_q_table(LAKE))):
        np.save(tmp_path / name, q_table)
    (tmp_path / "folder").mkdir()
    quick_ppo(LAKE).save(tmp_path / "folder" / "untrained")
    given = [str(tmp_path / name) for name in ("bad.npy", "folder", "good.npy")]
    assert main(["select", *given, "--env", LAKE, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["best"], printed["rivals"], len(printed["order"])) == (given[2], [], 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policies": "nowhere"}, "no folder"),
        ({"policies": [Coin()]}, "dict of policies"),
        ({"tolerance": -1}, "tolerance"),
        ({"env": "log.csv"}, "needs an env"),
        ({"n_episodes": 1}, "n_episodes"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        select_best(**{"policies": {"a": Coin()}, "env": Drift()} | arguments)
