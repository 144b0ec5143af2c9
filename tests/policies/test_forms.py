"""Policies as people have them."""

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Discrete
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from benchmarks.tasks.simulate import as_frame
from sb3_obi import Column, EpsilonGreedy, Evaluator, TabularPolicy, evaluate, exact_value, optimal_q_table
from tests.helpers import LAKE, Coin, assert_same, drift_data, fed, lake_data

Q, LOG = optimal_q_table(LAKE), as_frame(lake_data(4000))
BEST, CHANCES = Q.argmax(axis=1), EpsilonGreedy(Q, 0.2).source.probabilities
TREE = DecisionTreeClassifier().fit(np.arange(16)[:, None], BEST)
HOLES = [5, 7, 11, 12, 15]


@pytest.mark.parametrize(
    "policy",
    [
        BEST,
        BEST.tolist(),
        pd.Series(BEST).drop(HOLES)[::-1],
        pd.DataFrame(Q)[::-1],
        lambda state: Q[state].argmax(),
        lambda states: Q[states].argmax(axis=1),
        lambda states: torch.from_numpy(BEST[states]),
        dict(pd.Series(BEST).drop(HOLES)).__getitem__,
        TREE,
        TREE.predict_proba,
    ],
    ids=range(10),
)
def test_a_greedy_policy_in_any_form(policy):
    assert_same(evaluate(policy, LOG), evaluate(Q, LOG))
    assert evaluate(policy, LAKE, n_steps=300).value == evaluate(Q, LAKE, n_steps=300).value


def test_probabilities_in_any_form():
    terminal_zeros = CHANCES * ~np.isin(np.arange(16), HOLES)[:, None]
    log = LOG.join(pd.DataFrame(CHANCES[LOG.observation]).add_prefix("p_"))
    expected = evaluate(TabularPolicy(CHANCES), LOG)
    for policy in (
        TabularPolicy(terminal_zeros),
        TabularPolicy(pd.DataFrame(CHANCES).drop(HOLES).iloc[::-1, ::-1]),
        lambda states: CHANCES[states],
        lambda state: dict(enumerate(CHANCES[state])),
        Column("p"),
        Column(["p_0", "p_1", "p_2", "p_3"]),
    ):
        estimate = evaluate(policy, log)
        assert (estimate.lower, estimate.upper) == pytest.approx((expected.lower, expected.upper))
    assert exact_value(LAKE, TabularPolicy(terminal_zeros)) == pytest.approx(exact_value(LAKE, TabularPolicy(CHANCES)))


def test_a_zero_row_that_is_reached_is_no_action():
    policy = TabularPolicy(CHANCES * (np.arange(16) != 8)[:, None])
    assert "no action in 1 of the states it reaches: 8." in evaluate(policy, LOG).caveat
    for run in (evaluate, lambda policy, env: exact_value(env, policy)):
        with pytest.raises(ValueError, match="no action for a state"):
            run(policy, LAKE)


def clinic(n_rows=1500, seed=0):
    """Fluids help where the lactate is high."""
    rng = np.random.default_rng(seed)
    log = pd.DataFrame({"age": rng.uniform(2, 9, n_rows), "lactate": rng.choice(["low", "high"], n_rows)})
    log["action"], log["action_prob"] = rng.choice(["wait", "fluids"], n_rows), 0.5
    return log.assign(reward=1.0 * ((log.action == "fluids") == (log.lactate == "high")) + rng.normal(size=n_rows))


def test_functions_and_classifiers_get_the_tables_own_names_and_words():
    log, columns = clinic(), {"observation": ["age", "lactate"]}
    log["advice"] = np.where(log.lactate == "high", "fluids", "wait")
    log["p wait"], log["p fluids"] = log.advice == "wait", log.advice == "fluids"
    encoder = make_column_transformer((OneHotEncoder(), ["lactate"]))
    pipeline = make_pipeline(encoder, DecisionTreeClassifier()).fit(log[["lactate", "age"]], log.advice)
    expected = log.reward[log.action == log.advice].mean()
    for policy in (
        lambda rows: np.where(rows.lactate == "high", "fluids", "wait"),
        lambda row: "fluids" if row["lactate"] == "high" else "wait",
        lambda row: "fluids" if row[1] == "high" else "wait",
        pipeline,
        pipeline.predict_proba,
        Column("advice"),
        Column(["p wait", "p fluids"]),
    ):
        estimate = evaluate(policy, log, columns=columns)
        assert estimate.value == pytest.approx(expected, abs=0.02)
        assert 1 in estimate
        assert estimate.width < 0.2
    for policy, message in (
        (lambda row: "surgery", "'surgery' is not among the log's"),
        (lambda row: [0.2, 0.8], "do not say which action each is for"),
        (LogisticRegression().fit(log[["age", "reward"]], log.advice), "fitted on the columns"),
    ):
        with pytest.raises(ValueError, match=message):
            evaluate(policy, log, columns=columns)


def test_a_series_is_matched_to_the_columns_by_name():
    log = clinic().assign(age=lambda rows: rows.age > 5)
    log["advice"], columns = np.where(log.lactate == "high", "fluids", "wait"), {"observation": ["age", "lactate"]}
    expected = evaluate(Column("advice"), log, columns=columns)
    for keys in (["age", "lactate"], ["lactate", "age"], "lactate"):
        assert evaluate(log.groupby(keys).advice.first(), log, columns=columns).value == pytest.approx(expected.value)
    with pytest.raises(ValueError, match="each state once in its index"):
        evaluate(pd.Series(["wait", "fluids"]), log, columns=columns)
    with pytest.raises(ValueError, match="do not say which action each is for"):
        evaluate(
            lambda row: [0.2, 0.8], log.assign(action=pd.Categorical(log.action, ["wait", "fluids"])), columns=columns
        )


def test_functions_of_vectors():
    data = drift_data(300, 0.5, 0)
    assert evaluate(lambda x: [0.4, 0.6], data).value == pytest.approx(evaluate(Coin(0.6), data).value)
    one, many = (evaluate(f, "CartPole-v1", n_steps=1500) for f in (lambda x: x[2] > 0, lambda x: x[:, 2] > 0))
    assert_same(one, many)
    assert evaluate(lambda x: -x[2:], "Pendulum-v1", n_steps=1500, gamma=1).upper < 0


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda state, rng=np.random.default_rng(0): rng.integers(4), "return their probabilities instead"),  # noqa: B008
        (lambda states: Q[states], "must sum to one"),
        (lambda state: 1 / 0, "ZeroDivisionError"),
        (BEST[:5], "for each state"),
        (BEST[LOG.observation], "Column"),
        (LOG.action, "Column"),
        (pd.DataFrame(CHANCES), "TabularPolicy"),
        (Column("advice"), "no column 'advice'"),
        (Column("action_prob"), "give Column a list"),
        (Column("action"), "made without knowing that action"),
    ],
    ids=range(10),
)
def test_what_is_no_policy_is_named(policy, message):
    with pytest.raises(ValueError, match=message):
        evaluate(policy, LOG)


def test_a_function_that_changes_is_a_new_target():
    table = BEST.copy()
    evaluator = fed(Evaluator(Discrete(16), Discrete(4), lambda states: table[states]), lake_data(20_000))
    stamp, table[:] = evaluator.targets["target"].stamp(), 0
    assert evaluator.targets["target"].stamp() != stamp


def test_advice_that_has_seen_more_than_the_observation():
    """The state shows nothing, but the advice is right. No table over the states could earn as much."""
    rng = np.random.default_rng(0)
    advice, action = rng.integers(2, size=(2, 9000))
    steps = {"episode": np.arange(9000) // 3, "observation": np.arange(9000) % 3, "action": action, "advice": advice}
    log = pd.DataFrame(steps).assign(reward=rng.normal(action == advice))
    for rows in (log, log.assign(action_prob=0.5)):
        estimate = evaluate(Column("advice"), rows, ends="real", gamma=0.5, confidence_level=0.999)
        assert (1.75 in estimate, estimate.width < 0.3, estimate.target) == (True, True, "advice")
