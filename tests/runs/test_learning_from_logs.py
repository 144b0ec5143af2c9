"""Policies and propensities that are fitted to the log that judges them; and bandit logs."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from benchmarks.sources import bandit_logs
from benchmarks.tasks.simulate import as_frame
from sb3_obi import compare, evaluate, evaluate_learner, optimal_q_table
from tests.helpers import LAKE, RUNS, assert_covers, assert_mostly, lake_data


def best_means(rows):
    return rows.pivot_table("reward", "observation", "action").idxmax(axis=1).to_numpy()


@pytest.mark.slow
def test_a_learner_that_fits_only_noise_is_worth_nothing():
    def estimates():
        for seed in range(RUNS):
            rng = np.random.default_rng(seed)
            columns = {"observation": np.arange(600) % 10, "action": rng.integers(2, size=600), "action_prob": 0.5}
            yield evaluate_learner(best_means, pd.DataFrame(columns | {"reward": rng.normal(size=600)}), seed=seed)

    found = list(estimates())
    assert_covers(0, found, widest=0.4)
    assert np.std([each.value for each in found]) < 1.1 * np.mean([each.std_error for each in found])


def test_a_group_is_never_both_learnt_from_and_judged(tmp_path):
    log = as_frame(lake_data(3000)).assign(step=lambda rows: rows.groupby("episode").cumcount())
    log = log.assign(group=log.episode // 3, note="kept").sample(frac=1, random_state=0)
    log.to_csv(tmp_path / "log.csv", index=False)
    q, state = optimal_q_table(LAKE), np.random.get_state()[1].copy()  # noqa: NPY002
    for given in (log, tmp_path / "log.csv", [log[log.group < 9], log[log.group >= 9]]):
        seen = []
        estimate = evaluate_learner(lambda rows, seen=seen: (seen.append(rows), np.random.random(), q)[-1], given, 3)  # noqa: NPY002
        held_out = [log[~log.group.isin(rows.group)] for rows in seen]
        assert sum(map(len, held_out)) == len(log)
        assert [len(rows) + len(rest) for rows, rest in zip(seen, held_out, strict=True)] == [len(log)] * 3
        assert list(seen[0]) == list(log)
        assert "mean value of the 3 policies that were each learnt from 67%" in estimate.caveat
        assert estimate.bounded
        assert evaluate(q, log).value in estimate
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002


def test_a_model_that_every_fold_trains_is_refused():
    tree = DecisionTreeClassifier()
    with pytest.raises(ValueError, match="changed the policy that an earlier one returned"):
        evaluate_learner(lambda rows: tree.fit(rows[["observation"]], rows.reward > 0), confounded(0))


@pytest.mark.slow
@pytest.mark.parametrize("classifier", [None, LogisticRegression()])
def test_an_action_that_is_never_taken_in_some_contexts(classifier):
    """It pays 0.8, but 0.15 in the sixth of them where it is withheld."""

    def estimates():
        for seed in range(RUNS):
            rng = np.random.default_rng(seed)
            context = rng.random(2000)
            chance = 0.5 * (context < 5 / 6)
            action = rng.random(2000) < chance
            log = pd.DataFrame({"observation": context, "action": action, "reward": rng.random(2000) < 0.8})
            log = log if classifier else log.assign(action_prob=np.where(action, chance, 1 - chance))
            yield evaluate(np.ones_like, log, seed=seed, propensity_model=classifier)

    assert_covers((5 * 0.8 + 0.15) / 6, estimates(), widest=0.25)


def confounded(seed, n_rows=1500):
    """The sicker are treated more, and do worse. Treating everyone is worth 1."""
    rng = np.random.default_rng(seed)
    sickness = rng.normal(size=n_rows)
    action = rng.random(n_rows) < special.expit(sickness)
    return pd.DataFrame({"observation": sickness, "action": action, "reward": rng.normal(action - sickness)})


@pytest.mark.slow
def test_estimated_propensities_undo_confounding_by_the_observation():
    estimates = [
        evaluate(np.ones_like, confounded(s), seed=s, propensity_model=LogisticRegression()) for s in range(RUNS)
    ]
    assert_covers(1, estimates, widest=0.5)
    assert "were estimated by propensity_model" in estimates[0].caveat


def test_propensities_are_offered_and_checked():
    log = confounded(0)
    assert "propensity_model=" in evaluate(np.ones_like, log).note
    with pytest.raises(ValueError, match="too sure of the actions"):
        evaluate(np.ones_like, log, propensity_model=DecisionTreeClassifier())
    known = log.assign(action_prob=special.expit(np.where(log.action, 1, -1) * log.observation))
    assert (
        evaluate(np.ones_like, known, propensity_model=LogisticRegression()).value
        == evaluate(np.ones_like, known).value
    )


def test_a_learner_is_paired_with_the_behaviour():
    log = confounded(0, 4000)
    learner = evaluate_learner(lambda rows: np.ones_like, log, propensity_model=LogisticRegression())
    gain = compare(learner, evaluate("behavior", log), confidence_level=0.999)
    assert (0.5 in gain, 0 < gain.lower < gain.upper < 1, gain.diagnostics["correlation"] > 0.3) == (True, True, True)


@pytest.mark.slow
def test_a_very_sharp_logger():
    """The target's few mistakes are where the logger seldom agrees with it."""
    tasks = [bandit_logs.Task("Breast cancer", 3.0, seed) for seed in range(50)]
    truths, ours, plain = zip(*(bandit_logs.run(task, 4000, seed) for task in tasks for seed in range(6)), strict=True)
    assert_mostly(estimate.bounded and truth in estimate for truth, estimate in zip(truths, ours, strict=True))
    assert np.median([estimate.width for estimate in ours]) < 0.8 * np.median(np.diff(plain))
