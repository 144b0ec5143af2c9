"""Properties that must hold for any data. Hypothesis draws the same examples on every run."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.tasks.simulate import Simulator, random_mdp
from sb3_obi import Evaluator, Polynomial, TabularPolicy, Transitions
from tests.helpers import Coin, assert_same, drift_data, drift_evaluator, fed

quick = settings(max_examples=40, derandomize=True, database=None, deadline=None)
seeds = st.integers(0, 10**6)
KEYWORDS = [
    {},
    {"gamma": 0.5},
    {"gamma": 1, "horizon": 30},
    {"interval": "plugin"},
    {"interval": "random_scaling"},
    {"interval": "anytime"},
    {"step_size": Polynomial(0.05), "method": "tdc", "gamma": 0.8},
    {"trace_decay": 0.5, "gamma": 0.8},
]


@dataclass
class Job:
    """``table`` is the target's, or None on Box observations."""

    data: Transitions
    table: np.ndarray | None
    keywords: dict

    def evaluator(self):
        keywords = {"n_bootstrap": 30, "history_bytes": 2**20, "seed": 0} | self.keywords
        if self.table is None:
            return drift_evaluator(Coin(0.55), **keywords)
        return Evaluator(*map(gym.spaces.Discrete, self.table.shape), TabularPolicy(self.table), **keywords)

    def estimate(self):
        return fed(self.evaluator(), self.data).estimate()


@st.composite
def finite_jobs(draw):
    seed, n_states, n_actions = draw(seeds), draw(st.integers(1, 30)), draw(st.integers(1, 4))
    target, behavior = np.random.default_rng(seed).dirichlet(np.ones(n_actions), (2, n_states))
    simulator = Simulator(gym.wrappers.TimeLimit(random_mdp(seed, n_states, n_actions), 30))
    data = simulator.sample(behavior, draw(st.sampled_from([1, 40, 700, 5000])), seed)
    return Job(data, target, draw(st.sampled_from(KEYWORDS)))


@st.composite
def box_jobs(draw):
    data = drift_data(draw(st.sampled_from([1, 10, 200])), 0.5, draw(seeds), limit=30)
    return Job(data, None, draw(st.sampled_from(KEYWORDS)))


jobs = finite_jobs() | box_jobs()


def assert_close(estimate, other, scale=1.0):
    ends = sorted([scale * other.lower, scale * other.upper])
    size = abs(scale) * (abs(other.value) + (other.width if other.bounded else 1))
    expected = pytest.approx([scale * other.value, *ends], abs=1e-4 * size, nan_ok=True)
    assert [estimate.value, estimate.lower, estimate.upper] == expected


@quick
@given(jobs, st.lists(st.floats(0, 1), max_size=5))
def test_batches_make_no_difference(job, cuts):
    parts = np.split(np.arange(len(job.data)), sorted(int(cut * len(job.data)) for cut in cuts))
    assert_same(fed(job.evaluator(), *(job.data[rows] for rows in parts)).estimate(), job.estimate())


@quick
@given(jobs, st.floats(0, 1))
def test_saving_and_resuming_makes_no_difference(job, cut):
    cut = int(cut * len(job.data))
    with tempfile.TemporaryDirectory() as folder:
        fed(job.evaluator(), job.data[:cut]).save(Path(folder, "file"))
        resumed = Evaluator.load(Path(folder, "file"), Coin(0.55) if job.table is None else None)
    assert_same(fed(resumed, job.data[cut:]).estimate(), job.estimate())


@quick
@given(jobs, st.floats(-9, 9))
def test_scaling_rewards_scales_the_interval(job, exponent):
    scaled = replace(job, data=replace(job.data, rewards=10**exponent * job.data.rewards))
    assert_close(scaled.estimate(), job.estimate(), 10**exponent)


@quick
@given(finite_jobs(), seeds)
def test_relabelling_states_and_actions_changes_nothing(job, seed):
    states, actions = map(np.random.default_rng(seed).permutation, job.table.shape)
    table, data = np.empty_like(job.table), job.data
    table[np.ix_(states, actions)] = job.table
    here, there = states[data.observations], states[data.next_observations]
    data = replace(data, observations=here, actions=actions[data.actions], next_observations=there)
    assert_close(Job(data, table, job.keywords).estimate(), job.estimate())


@quick
@given(jobs, st.floats(0.01, 0.9999), st.floats(0.01, 0.9999))
def test_a_higher_level_never_narrows_the_interval(job, one, other):
    jobs_by_level = (replace(job, keywords=job.keywords | {"confidence_level": x}) for x in sorted([one, other]))
    inner, outer = (each.estimate() for each in jobs_by_level)
    assert outer.lower <= inner.lower <= inner.upper <= outer.upper
