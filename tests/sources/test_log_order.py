"""A log gives the same value however its rows were ordered, split or padded; or a message that names the cause."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Discrete

from sb3_obi import EpsilonGreedy, TabularPolicy, evaluate, optimal_q_table
from sb3_obi.sources.logs import table_files, table_order
from tests.helpers import LAKE

SPACES = {"observation_space": Discrete(15), "action_space": Discrete(2)}


def stays(seed, first_step=0, n=300):
    """They begin on any day, last 6 to 14, and pay 1 at the end."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(6, 15, n)
    episode, step = np.repeat(np.arange(n), lengths), np.concatenate([np.arange(length) for length in lengths])
    ends = step == lengths[episode] - 1
    columns = {"episode": episode, "step": step + first_step, "day": rng.integers(0, 80, n)[episode] + step}
    return pd.DataFrame(
        columns | {"observation": step, "action": 0, "reward": 1.0 * ends, "terminated": ends, "truncated": False}
    )


def value(log, **keywords):
    estimate = evaluate("behavior", log, gamma=0.9, **SPACES | keywords)
    return pytest.approx(estimate.value), estimate.n_transitions, estimate.bounded


@pytest.mark.parametrize("seed", range(4))
def test_a_step_column_orders_the_rows(seed, monkeypatch):
    monkeypatch.setattr(table_files, "BATCH_ROWS", 97)
    monkeypatch.setattr(table_order, "BATCH_ROWS", 97)
    log = stays(seed, first_step=seed % 2)
    newest_first = log.sort_values(["episode", "step"], ascending=[True, False])
    for rows in (newest_first, log.sample(frac=1, random_state=seed), log.sort_values("day")):
        assert value(rows) == value(log)
        assert value(rows.drop(columns="step"), columns={"step": "day"}) == value(log)
    assert value(log)[0] == np.mean(0.9 ** (log.groupby("episode").size() - 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda log: log.drop(index=2), "jumps from step 1 to 3"),
        (lambda log: pd.concat([log, log[4:5]]), "step 4 twice"),
    ],
)
def test_gaps_and_repeats_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        value(change(stays(0)))


def test_episodes_that_were_under_way_are_no_starts():
    log = stays(0)
    later = log[log.day >= 30]
    assert value(later) == value(log[log.day - log.step >= 30])
    assert "under way" in evaluate("behavior", later, **SPACES).caveat


@pytest.mark.parametrize("form", ["steps", "successors", "bare"])
def test_files_split_by_date_are_one_log(form, tmp_path):
    log = stays(1)
    log = log if form == "steps" else log.drop(columns="step")
    log = log.assign(next_observation=log.observation + 1) if form == "successors" else log
    files = [tmp_path / f"{month}.csv" for month in range(4)]
    for month, rows in log.groupby(log.day // 30):
        rows.to_csv(files[month], index=False)
    assert value(files) == value(log)
    if form == "steps":
        assert value(files[::-1]) == value(log)


@pytest.mark.parametrize("ending", [True, False])
def test_files_that_number_their_episodes_afresh_stay_apart(ending):
    parts = [log.assign(terminated=log.terminated & ending) for log in (stays(0), stays(1))]
    whole = pd.concat([parts[0], parts[1].assign(episode=parts[1].episode + 1000)])
    assert value(parts)[:2] == value(whole)[:2]


def vector_log(env_id, mode):
    env = gym.make_vec(env_id, 1, "sync", vector_kwargs={"autoreset_mode": mode})
    (states, _), rows, ended = env.reset(seed=0), [], False
    env.action_space.seed(0)
    for _ in range(3000):
        actions = env.action_space.sample()
        following, rewards, terminated, truncated, _ = env.step(actions)
        rows.append((states[0], actions[0], rewards[0], following[0], terminated[0], truncated[0], ended))
        states, ended = following, terminated[0] or truncated[0]
    names = ["observation", "action", "reward", "next_observation", "terminated", "truncated", "after_end"]
    return pd.DataFrame(rows, columns=names), {
        "observation_space": env.single_observation_space,
        "action_space": env.single_action_space,
    }


@pytest.mark.parametrize("env_id", [LAKE, "CartPole-v1"])
@pytest.mark.parametrize("sparse", [False, True])
def test_reset_rows_are_left_out_and_first_steps_are_not(env_id, sparse):
    for mode in (gym.vector.AutoresetMode.NEXT_STEP, gym.vector.AutoresetMode.SAME_STEP):
        log, spaces = vector_log(env_id, mode)
        has_dummies = mode == gym.vector.AutoresetMode.NEXT_STEP
        log["reward"] = 1.0 * log.terminated if sparse else 1.0 - has_dummies * log.after_end
        clean = log[~log.after_end] if has_dummies else log
        assert value(log, **spaces) == value(clean, **spaces)
        assert value(log, **spaces)[1] == len(clean)
        for given in (log, [log]):
            assert ("only reset the env" in (evaluate("behavior", given, **spaces).caveat or "")) == has_dummies


def test_a_bare_table_of_probabilities_is_refused():
    best = np.eye(4)[optimal_q_table(LAKE).argmax(axis=1)]
    with pytest.raises(ValueError, match="TabularPolicy"):
        evaluate(0.6 * best + 0.1, LAKE, n_steps=100)
    # These act alike however they are read.
    values = {evaluate(each, LAKE, n_steps=500).value for each in (best, EpsilonGreedy(0.6 * best + 0.1, 0))}
    assert len(values) == 1
    assert evaluate(TabularPolicy(0.6 * best + 0.1), LAKE, n_steps=500).value not in values


@pytest.mark.parametrize(
    ("cell", "message"), [("1.250", "decimals or thousands"), ("x" * 5000, r"'x+\.\.\.x+', which")]
)
def test_a_doubtful_cell_is_named_briefly(cell, message, tmp_path):
    (tmp_path / "log.csv").write_text(f"episode;observation;action;reward;terminated\n0;0;0;1,5;1\n1;0;0;{cell};1\n")
    with pytest.raises(ValueError, match=message):
        value(tmp_path / "log.csv")


def test_ids_that_are_dates_match_between_a_csv_file_and_a_frame(tmp_path):
    log = stays(0).assign(episode=lambda frame: pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.episode, "D"))
    log[log.step < 3].to_csv(tmp_path / "first.csv", index=False)
    assert value([tmp_path / "first.csv", log[log.step >= 3]]) == value(log)


def test_tables_in_reverse_order_are_refused_where_states_often_match_by_chance():
    log = stays(0).assign(observation=lambda frame: np.random.default_rng(0).integers(3, size=len(frame)))
    log["next_observation"] = log.observation.shift(-1, fill_value=0)
    parts = [part.drop(columns="step") for part in (log[log.step >= 3], log[log.step < 3])]
    with pytest.raises(ValueError, match="time order"):
        value(parts)


def test_a_wide_table_is_checked_as_a_whole(monkeypatch):
    monkeypatch.setattr(table_order, "BATCH_BYTES", 64)
    with pytest.raises(ValueError, match="jumps from step 2 to 4"):
        value(stays(0, n=8).query("episode != 3 or step != 3"))
