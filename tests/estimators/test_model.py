"""The learned model: right where it is admitted, and not admitted where it would be wrong."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from benchmarks.tasks.monte_carlo import monte_carlo_values, parallel_envs
from sb3_obi import (
    Evaluator,
    Policy,
    PolicyEvaluationCallback,
    Transitions,
    compare,
    evaluate,
    evaluate_policies,
    merge,
)
from tests.helpers import RUNS, Coin, assert_all_hold, assert_covers, assert_same, quick_ppo

SPACES = {"observation_space": Box(-np.inf, np.inf, (1,), np.float64), "action_space": Discrete(2)}
LIMIT = 20


class Steer(Policy):
    """Deterministically towards a level."""

    def __init__(self, level):
        self.level = level

    def sample(self, observations, rng, context=None):
        return (observations[:, 0] < self.level).astype(np.int64)

    def log_prob(self, observations, actions, context=None):
        return np.where(actions == self.sample(observations, None), 0, -np.inf)


def plain(x, actions, rng):
    """The next level, the reward, and whether that is the end."""
    return 0.9 * x + 0.4 * actions - 0.2, 1 + x, x < -9


def cliff(x, actions, rng):
    x, rewards, _ = plain(x, actions, rng)
    return x, rewards, x < -0.9


def played(step, policy, n_episodes, rng):
    """A log with no probabilities, and its episodes' returns."""
    x, running, rows, returns = rng.uniform(-0.8, 0.8, n_episodes), np.ones(n_episodes, bool), [], 0
    for t in range(LIMIT):
        actions = policy.sample(x[:, None], rng)
        following, rewards, ends = step(x, actions, rng)
        rows.append((running, x, actions, rewards, following, ends, np.full(n_episodes, t == LIMIT - 1)))
        x, running, returns = following, running & ~ends, returns + running * rewards
    kept, x, actions, rewards, following, ends, last = (np.array(column).T for column in zip(*rows, strict=True))
    columns = x[kept, None], actions[kept], rewards[kept], following[kept, None], ends[kept], last[kept]
    return Transitions(*columns), returns


def log_of(step, seed=0, n_episodes=100, behavior=None):
    return played(step, behavior or Coin(), n_episodes, np.random.default_rng(seed))[0]


def truth(step, policy):
    return played(step, policy, 100_000, np.random.default_rng(99))[1].mean()


def judged(policy, log, **keywords):
    return evaluate(policy, log, **{"gamma": 1, "horizon": LIMIT, "estimator": "model"} | SPACES | keywords)


@pytest.mark.slow
def test_it_covers_without_probabilities():
    estimates = [judged(Steer(-0.6), log_of(cliff, seed), seed=seed) for seed in range(RUNS)]
    assert_covers(truth(cliff, Steer(-0.6)), estimates, 2)
    assert {estimate.estimator for estimate in estimates} == {"model"}
    assert "learned model" in estimates[0].caveat


def test_targets_share_the_model_so_its_noise_cancels_in_their_difference():
    policies = {"a": Steer(0.3), "b": Steer(0.25)}
    a, b = evaluate_policies(policies, log_of(plain), gamma=1, horizon=LIMIT, estimator="model", **SPACES).values()
    assert_all_hold(truth(plain, policies["a"]) - truth(plain, policies["b"]), [compare(a, b)])
    assert compare(a, b).std_error < np.hypot(a.std_error, b.std_error) / 2


def noisy(x, actions, rng):
    x, rewards, ends = plain(x, actions, rng)
    return x + 0.05 * rng.normal(size=len(x)), rewards, ends


def slipping(x, actions, rng):
    x, rewards, ends = plain(x, actions, rng)
    return np.where(rng.random(len(x)) < 0.01, -3, x), rewards, ends


def prized(x, actions, rng):
    x, rewards, ends = plain(x, actions, rng)
    return x, rewards + 20 * (rng.random(len(x)) < 0.001), ends


def mortal(x, actions, rng):
    x, rewards, _ = plain(x, actions, rng)
    return x, rewards, rng.random(len(x)) < 0.02


def flat(x, actions, rng):
    x, _, ends = plain(x, actions, rng)
    return x, -np.ones(len(x)), ends


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (noisy, "held-out steps"),
        (slipping, "steps|jumps"),
        (prized, "steps|jumps"),
        (mortal, "endings"),
        (flat, "vary"),
    ],
)
def test_it_is_not_admitted_where_the_env_is_not_as_it_assumes(step, cause):
    estimate = judged(Steer(0.3), log_of(step, n_episodes=300))
    assert not estimate.bounded
    assert any(word in estimate.note.split("could not stand in")[1] for word in cause.split("|"))


@pytest.mark.slow
def test_ends_that_the_state_only_partly_explains_are_allowed_for():
    def both(x, actions, rng):
        x, rewards, ends = cliff(x, actions, rng)
        return x, rewards, ends | (rng.random(len(x)) < 0.003)

    estimate = judged(Steer(0.6), log_of(both, n_episodes=1000, behavior=Coin(0.4)))
    assert truth(both, Steer(0.6)) in estimate
    assert estimate.bounded
    assert truth(both, Steer(0.6)) not in estimate.unguarded()


def test_beyond_the_data_it_takes_the_worst_and_the_best():
    estimate = judged(Coin(0.03), log_of(cliff, n_episodes=300, behavior=Coin(0)))
    assert "beyond the data" in estimate.note
    assert estimate.bounded
    assert truth(cliff, Coin(0.03)) in estimate


def test_with_no_end_seen_going_beyond_the_data_leaves_no_interval():
    assert "goes where the data do not" in judged(Coin(0.03), log_of(plain, behavior=Coin(0))).note


def test_an_action_never_tried_in_some_region_leaves_no_interval():
    class Shielded(Coin):
        def sample(self, observations, rng, context=None):
            return super().sample(observations, rng) * (observations[:, 0] < 0.3)

    estimate = judged(Steer(0.6), log_of(plain, behavior=Shielded()))
    assert "like none in the data" in estimate.note
    assert not estimate.bounded


@pytest.mark.slow
def test_a_model_that_fails_to_replay_real_episodes_is_not_admitted():
    def by_the_edge(x, actions, rng):
        x = 0.5 * x + 0.88 * actions - 0.44 + 0.015 * rng.normal(size=len(x))
        return x, np.ones(len(x)), x < -0.895

    estimate = judged(Steer(-9), log_of(by_the_edge, n_episodes=1500, behavior=Coin(0.2)))
    assert "returns on held-out episodes" in estimate.note
    assert not estimate.bounded


def test_a_prize_on_a_last_step_with_no_successor_is_not_overlooked():
    log = log_of(plain)
    assert (
        "rare jumps"
        in judged(Steer(0.3), replace(log, rewards=log.rewards + log.truncated, next_unknown=log.truncated)).note
    )


def test_each_kind_of_end_keeps_its_own_reward():
    def goal_or_crash(x, actions, rng):
        x = x + 0.5 * actions - 0.25
        return x, 1.0 * (x > 1) - 0.01, np.abs(x) > 1

    log = log_of(goal_or_crash, n_episodes=1500, behavior=Coin(0.65))
    estimate = judged(Coin(0.4), log)
    assert_all_hold(truth(goal_or_crash, Coin(0.4)), [estimate])
    assert estimate.value == pytest.approx(truth(goal_or_crash, Coin(0.4)), abs=0.04)


def test_slight_noise_that_matters_is_simulated():
    def by_the_edge(x, actions, rng):
        x = 0.5 * x + 0.88 * actions - 0.44 + 0.005 * rng.normal(size=len(x))
        return x, np.ones(len(x)), x < -0.888

    estimate = judged(Steer(-9), log_of(by_the_edge, n_episodes=1500, behavior=Coin(0.4)))
    assert estimate.bounded
    assert truth(by_the_edge, Steer(-9)) in estimate
    assert estimate.value < LIMIT - 2


def test_ends_that_are_unexplained_just_where_the_target_goes_are_allowed_for():
    def risky(x, actions, rng):
        following, rewards, ends = cliff(x, actions, rng)
        return following, rewards, ends | ((x > 0.7) & (rng.random(len(x)) < 0.05))

    estimate = judged(Steer(0.8), log_of(risky, n_episodes=600, behavior=Coin(0.45)))
    assert estimate.bounded
    assert truth(risky, Steer(0.8)) in estimate


def test_a_log_that_lacks_last_observations_will_do():
    log = log_of(cliff, n_episodes=300, behavior=Coin(0.4))
    log = replace(log, next_observations=np.where(log.terminated[:, None], log.observations, log.next_observations))
    assert_all_hold(truth(cliff, Coin(0.2)), [judged(Coin(0.2), log)])


def test_a_long_log_that_is_sorted_by_its_starts_is_refused():
    log = log_of(plain, n_episodes=12_000)
    order = np.argsort(log.observations[::LIMIT, 0])
    assert "shuffle" in judged(Steer(0.3), log[(LIMIT * order[:, None] + np.arange(LIMIT)).ravel()]).note
    assert judged(Steer(0.3), log).bounded


def test_it_is_used_only_when_asked_for():
    log = replace(log := log_of(plain), behavior_log_probs=np.full(len(log), np.log(0.5)))
    chosen = [judged(Coin(0.55), log, estimator=estimator).estimator for estimator in ("auto", "scores", "model")]
    assert chosen == ["scores", "scores", "model"]
    assert not judged(Steer(0.3), log_of(plain), estimator="auto").bounded
    with pytest.raises(ValueError, match="needs vectors"):
        Evaluator(Discrete(2), Discrete(2), Coin(), estimator="model")


def test_a_policy_that_cannot_act_is_no_error():
    class Scored(Steer):
        def sample(self, observations, rng, context=None):
            raise NotImplementedError

        def log_prob(self, observations, actions, context=None):
            return np.zeros(len(actions))

    assert "could not be run" in judged(Scored(0), log_of(plain)).note


def test_batches_and_questions_change_nothing_and_a_summary_goes_without():
    log, (whole, parts) = (
        log_of(cliff),
        (Evaluator(*SPACES.values(), Steer(0), seed=0, estimator="model") for _ in range(2)),
    )
    whole.update(log)
    for rows in (slice(1200), slice(1200, None)):
        parts.update(log[rows])
        parts.estimate()
    assert_same(whole.estimate(), parts.estimate())
    assert whole.estimate().bounded
    assert "summaries hold no transitions" in merge([whole.summary()]).estimate().note


@pytest.mark.slow
def test_in_training_it_gives_greedy_both_bands_and_disturbs_nothing():
    callback = PolicyEvaluationCallback("greedy", seed=0, estimator="model")
    alone, model = (quick_ppo("CartPole-v1", n_steps=2048).learn(4096, each) for each in (None, callback))
    assert all(map(torch.equal, alone.policy.parameters(), model.policy.parameters()))
    act = lambda states: model.predict(states, deterministic=True)[0]  # noqa: E731
    truths = monte_carlo_values(parallel_envs("CartPole-v1", 4000), act, 0.99, 500)
    for value, estimate in zip(truths, (callback.estimate(), callback.estimate(gamma=1)), strict=True):
        assert_all_hold(value, [estimate])
        assert (estimate.estimator, estimate.width < value / 4) == ("model", True)


@pytest.mark.slow
def test_a_trained_model_is_saved_and_resumed(tmp_path):
    callback = PolicyEvaluationCallback("greedy", gamma=0.9, seed=0, estimator="model")
    model = quick_ppo("Pendulum-v1", n_steps=2048).learn(2048, callback=callback)
    assert callback.evaluator.storage.model.learned.is_trained
    callback.save(tmp_path / "saved")
    for other in (PolicyEvaluationCallback.load(tmp_path / "saved"), copy.deepcopy(callback)):
        other.init_callback(model)
        assert_same(other.estimate(), callback.estimate())
    assert callback.estimate().estimator == "model"


@pytest.mark.slow
def test_its_own_bias_is_allowed_for_where_no_spread_of_starts_hides_it():
    """A thermostat with one start and no noise, whose reward jumps where the room is cold."""

    def room(x, actions, outside):
        x = x + 0.05 * (outside - x) + actions
        return x, -np.abs(x - 20) - 0.3 * actions - 0.5 * (x < 19.5)

    def episodes(n, epsilon, outside, rng):
        x, rows = np.full(n, 17.0), []
        for t in range(50):
            actions = np.where(rng.random(n) < epsilon, rng.integers(2, size=n), x < 20)
            following, rewards = room(x, actions, outside)
            rows.append((x, actions, rewards, following, np.zeros(n, bool), np.full(n, t == 49)))
            x = following
        x, actions, rewards, following, *flags = (np.array(column).T.ravel() for column in zip(*rows, strict=True))
        return Transitions(x[:, None], actions, rewards, following[:, None], *flags)

    n_held = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        outside = rng.uniform(8, 12)
        estimate = judged(Steer(20), episodes(200, 0.3, outside, rng), horizon=50, seed=seed)
        n_held += estimate.width < 5 and episodes(1, 0, outside, rng).rewards.sum() in estimate
    assert n_held >= 17
