"""Files that the first release wrote, with the numbers that it gave. They are never to be written again."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO

from sb3_obi import EpsilonGreedy, Evaluator, PolicyEvaluationCallback, Polynomial, exact_value, merge, optimal_q_table
from tests.helpers import (
    LAKE,
    SEPSIS,
    STATED,
    Coin,
    Drift,
    assert_saves_again,
    drift_data,
    drift_evaluator,
    fed,
    lake_data,
    lake_evaluator,
    small,
)

FOLDER = Path(__file__).parents[1] / "fixtures/format_1"
NUMBERS = json.loads((FOLDER / "numbers.json").read_text())
CALLBACKS = [name for name in NUMBERS if name.startswith("callback")]
CHANCES = {"box": 0.55, "box_long": 0.55, "box_summary": 0.55, "box_far_summary": 0.75}
WITH_FEATURES = ("box_far_summary", "box_tail_summary", "box_return_summary", "box_fixed_point_summary")


def opened(name, file=None):
    target = Coin(CHANCES.get(name, 0.5)) if name.startswith(("box", "nested")) else None
    return Evaluator.load(file or FOLDER / f"{name}.obi", target, np.tanh if name in WITH_FEATURES else None)


@pytest.mark.parametrize("name", sorted(NUMBERS.keys() - {*CALLBACKS, "empty", "lake_groups"}))
def test_an_evaluator_gives_its_old_estimate_and_saves_again(name, tmp_path):
    evaluator = opened(name)
    assert_saves_again(evaluator, tmp_path / "again", partial(opened, name))
    # That release took both on trust.
    evaluator.assume(**STATED)
    for estimate, old in zip(evaluator.estimates().values(), NUMBERS[name], strict=True):
        assert (estimate.target, estimate.n_transitions) == (old["target"], old["n_transitions"])
        # The estimators have changed, so episodes that are scored afresh give a slightly different answer.
        assert estimate.value == pytest.approx(
            old["value"],
            abs=0.4 * old["std_error"] if name in ("box", "hidden_merged") else 1e-3 * old["std_error"] + 1e-4,
        )
        assert estimate.std_error == pytest.approx(old["std_error"], rel=0.15)
        assert 0.85 < estimate.width / (old["upper"] - old["lower"]) < 1.6


def test_an_empty_evaluator_and_groups():
    assert opened("empty").estimate().note == "No data yet."
    grouped, (old,) = opened("lake_groups").estimate(), NUMBERS["lake_groups"]
    assert old["lower"] < grouped.lower < grouped.upper < old["upper"]
    assert grouped.fit.n_effective < grouped.n_transitions / 50


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callbacks_history_is_whole(name, tmp_path):
    features = np.tanh if name == "callback_recurrent" else None
    PolicyEvaluationCallback.load(FOLDER / f"{name}.obi", features=features).save(tmp_path / "again")
    history = PolicyEvaluationCallback.load(tmp_path / "again", features=features).history
    assert [{key: getattr(e, key) for key in old} for e, old in zip(history, NUMBERS[name], strict=True)] == NUMBERS[
        name
    ]
    assert all(estimate.restated(0.99).width >= estimate.width for estimate in history)


@pytest.mark.filterwarnings("error:Evaluation stopped")
@pytest.mark.parametrize(
    ("name", "env_id"), [("callback", LAKE), ("callback_lake", LAKE), ("callback_box", "CartPole-v1")]
)
def test_a_callback_carries_on(name, env_id):
    callback = PolicyEvaluationCallback.load(FOLDER / f"{name}.obi")
    n_before = callback.history[-1].n_transitions
    PPO("MlpPolicy", env_id, n_steps=256, n_epochs=1, seed=0, **small()).learn(256, callback=callback)
    assert callback.estimate().n_transitions == n_before + 256
    assert np.isfinite(callback.estimate().value)


@pytest.mark.parametrize("name", ["finite_scalar", "box_scalar"])
def test_a_resumed_evaluator_is_as_one_never_stopped(name):
    """Each file holds the first 4,500 steps."""
    small_file = {"n_bootstrap": 20, "history_bytes": 2**21}
    if name == "box_scalar":
        fresh, data = drift_evaluator(step_size=Polynomial(0.01), **small_file), drift_data(500, 0.5, 0)
    else:
        fresh, data = lake_evaluator(step_size=Polynomial(), method="gtd2", **small_file), lake_data(20_000)
    # Features are standardised on the first chunk.
    fresh.storage.window.chunk_length = opened(name).storage.window.chunk_length
    resumed, fresh = fed(opened(name), data[4500:]).estimate(), fed(fresh, data).estimate()
    np.testing.assert_allclose([resumed.lower, resumed.upper], [fresh.lower, fresh.upper], rtol=1e-4)


@pytest.mark.parametrize("name", ["box_summary", "box_long"])
def test_old_sums_merge_with_new_ones(name):
    old = opened(name)
    n_episodes = old.n_transitions // 20
    new = fed(drift_evaluator(Coin(0.55), n_bootstrap=40), drift_data(n_episodes, 0.5, 9))
    merged = merge([old, new]).estimate()
    assert merged.value == pytest.approx((old.estimate().value + new.estimate().value) / 2, abs=0.1)
    assert merged.std_error == pytest.approx(old.estimate().std_error / 2**0.5, rel=0.3)
    assert merged.bounded
    assert Drift.value(0.55, 0.99) in merged


def test_old_evidence_of_hidden_state_still_counts():
    estimate = opened("hidden_merged").estimate()
    assert "hide part of the state" in estimate.note
    assert estimate.bounded
    assert exact_value(gym.make(SEPSIS, p_diabetes=0.2), EpsilonGreedy(optimal_q_table(SEPSIS), 0.25)) in estimate
