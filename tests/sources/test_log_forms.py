"""A log in any of the forms that people have gives the clean log's value, or a message that names the cause."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from benchmarks.tasks.simulate import Simulator, TableEnv, as_frame
from sb3_obi import Column, Evaluator, TabularPolicy, Transitions, evaluate, evaluate_policies, read_log
from sb3_obi.sources.logs import table_files, table_order
from sb3_obi.sources.logs.base import Layout
from sb3_obi.sources.logs.survey import inferred_spaces
from tests.helpers import LAKE, fed
from tests.sources.test_log_order import stays, vector_log

STATES, ACTIONS = ["calm", "ill", "gravely ill", "feverish", "gone"], ["wait", "fluids", "None"]


class Export:
    """A random task's whole episodes, which pay at the end; with what must be said to read them as they now are."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)

        def outcomes():
            chances = rng.dirichlet(np.ones(6)) * 0.9 + np.eye(6)[4:].mean(axis=0) * 0.1
            return [(chance, min(k, 4), float(k == 5), k >= 4) for k, chance in enumerate(chances)]

        env = TableEnv([[outcomes() for _ in ACTIONS] for _ in STATES], np.array([0.5, 0.3, 0.2, 0, 0]))
        rows = as_frame(Simulator(env).sample(rng.dirichlet(np.full(3, 5), 5), 1500, seed))
        rows = rows[rows.groupby("episode").terminated.transform("any")]
        self.rows = rows.assign(step=rows.groupby("episode").cumcount())
        self.best = rng.integers(3, size=5)
        self.policy, self.columns, self.keywords = self.best, {}, {}

    def values(self, log=None):
        policies = {"new": self.policy, "old": "behavior"}
        log = self.rows if log is None else log
        return evaluate_policies(policies, log, gamma=0.9, columns=self.columns, **self.keywords)

    def drop(self, *names):
        self.rows = self.rows.drop(columns=list(names), errors="ignore")

    def derived_successors(self):
        self.drop("next_observation")

    def one_flag(self):
        self.drop("truncated")

    def advice_column(self):
        self.rows, self.policy = self.rows.assign(advice=self.best[self.rows.observation]), Column("advice")

    def blank_rewards(self):
        self.rows = self.rows.assign(reward=self.rows.reward.where(self.rows.terminated))

    def outcome_rows(self):
        last = self.rows[self.rows.terminated]
        blanks = {name: np.nan for name in ("action", "action_prob", "advice", "next_observation") if name in last}
        steps = self.rows.assign(terminated=False, reward=0 if self.rows.reward.notna().all() else np.nan)
        self.rows = pd.concat([steps, last.assign(observation=4, step=last.step + 1, **blanks)]).sort_values(
            ["episode", "step"]
        )

    def words(self):
        words = {"observation": STATES, "next_observation": STATES, "action": ACTIONS, "advice": ACTIONS}
        is_categorical = self.rng.random() < 0.3
        for name in words.keys() & set(self.rows):
            cells = self.rows[name].map(dict(enumerate(words[name])))
            self.rows = self.rows.assign(**{name: pd.Categorical(cells, words[name]) if is_categorical else cells})
        protocol = {state: ACTIONS[action] for state, action in zip(STATES[:4], self.best, strict=False)}
        forms = [pd.Series(protocol), protocol.__getitem__, TabularPolicy(pd.get_dummies(pd.Series(protocol)))]
        self.policy = self.policy if isinstance(self.policy, Column) else forms[self.rng.integers(3)]
        self.rows = self.rows.assign(terminated=self.rows.terminated.map({True: "Yes", False: "no"}))

    def no_flags(self):
        self.drop("terminated", "truncated")
        self.keywords["ends"] = "real"

    def dates(self):
        hours = self.rows.episode * 5 + self.rows.step * 4 + self.rng.random(len(self.rows))
        times = pd.Timestamp("2024-02-27") + pd.to_timedelta(hours.round(2), "h")
        self.rows, self.columns["step"] = (
            self.rows.assign(step=times).rename(columns={"step": "Charted at"}),
            "charted at",
        )

    def two_keys(self):
        ward, bed = divmod(self.rows.episode, 20)
        self.rows, self.columns["episode"] = self.rows.assign(ward=ward.map("ward {}".format), bed=bed), ["ward", "bed"]
        self.drop("episode")

    def shuffled(self):
        self.rows = self.rows.sample(frac=1, random_state=self.rng)

    def saved(self, folder):
        suffix = self.rng.choice(["csv", "csv.gz", "csv.zip", "tsv.xz", "parquet", "frame"])
        parts = np.array_split(np.arange(len(self.rows)), self.rng.choice([1, 1, 3]))
        paths = [folder / f"{number}.{suffix}" for number in range(len(parts))]
        frames = [self.rows.iloc[part] for part in parts]
        for frame, path in zip(frames, paths, strict=True):
            if suffix != "frame":
                frame.to_parquet(path) if suffix == "parquet" else frame.to_csv(
                    path, sep=",\t"["tsv" in suffix], index=False
                )
        logs = frames if suffix == "frame" else paths
        return logs if len(logs) > 1 else logs[0]


CHANGES = "derived_successors one_flag advice_column blank_rewards outcome_rows words no_flags dates two_keys shuffled"


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 60))])
def test_random_exports_give_the_clean_logs_values(seed, tmp_path, monkeypatch):
    export = Export(seed)
    clean = export.values()
    if seed % 3 == 0:
        for module in (table_files, table_order):
            monkeypatch.setattr(module, "BATCH_ROWS", 301)
        monkeypatch.setattr(table_order, "BATCH_BYTES", 50_000)
        monkeypatch.setattr(table_order, "_FEWEST_ROWS", 1)
    for change in CHANGES.split():
        if export.rng.random() < 0.5:
            getattr(export, change)()
    found = export.values(export.saved(tmp_path))
    for name, estimate in found.items():
        assert estimate.n_transitions == clean[name].n_transitions
        assert (estimate.bounded, estimate.std_error) == (True, pytest.approx(clean[name].std_error, rel=0.4))
        # Another order gives the episodes other bootstrap weights and baselines, and may change the estimator.
        assert estimate.value == pytest.approx(
            clean[name].value,
            abs=1e-9
            if name == "old" or estimate.estimator == clean[name].estimator == "counts"
            else 0.3 * estimate.width,
        )


def test_four_arrays_in_order():
    export = Export(0)
    four = export.rows[["observation", "action", "reward", "terminated"]]
    for name, estimate in export.values(four).items():
        assert estimate.value == pytest.approx(export.values(export.rows.drop(columns="action_prob"))[name].value)
    with pytest.raises(ValueError, match="next row's step is no later; name an 'episode' column"):
        export.values(export.rows.sort_values("step", kind="stable")[[*four, "step"]])


def test_last_rows_need_one_word():
    log = stays(0).drop(columns=["terminated", "truncated"])
    with pytest.raises(ValueError, match=r"ends='real'.* or ends='cut'"):
        evaluate("behavior", log)
    for ends, flags in (("real", {}), ("cut", {"terminated": False})):
        assert evaluate("behavior", log, ends=ends).value == evaluate("behavior", stays(0).assign(**flags)).value
    with pytest.raises(ValueError, match="no end flag"):
        evaluate("behavior", stays(0), ends="cut")
    with pytest.raises(ValueError, match="share episode ids"):
        evaluate("behavior", [part.drop(columns="step") for _, part in log.groupby(log.day // 30)], ends="real")


def test_a_bandits_rows_are_episodes_unless_a_column_says_otherwise(tmp_path):
    log = stays(0)[["observation", "action", "reward"]]
    (tmp_path / "log.csv").write_text("Clicks\n" + log.to_csv(index=False))
    for given in (log, tmp_path / "log.csv", log.assign(price=np.linspace(0, 1, len(log)), impression=log.index)):
        estimate = evaluate("behavior", given, gamma=1)
        assert (estimate.value, estimate.caveat) == (
            pytest.approx(log.reward.mean()),
            "Each row is taken for a whole episode.",
        )
    for sign in ({"done": stays(0).terminated}, {"patient": stays(0).episode}, {"who": log.index % 300}):
        with pytest.raises(ValueError, match=f"column '{next(iter(sign))}' may be an end flag or an 'episode'"):
            evaluate("behavior", log.assign(**sign), ends="real")
        assert evaluate("behavior", log.assign(**sign), ends="bandit").value == pytest.approx(log.reward.mean())


def changed(column, row, cell, log=None):
    log = stays(0) if log is None else log
    return log.assign(**{column: log[column].astype(object).where(log.index != row, cell)})


DATED = stays(0).drop(columns="step").assign(day=lambda rows: pd.to_datetime(rows.day, unit="D"))
WORDY = stays(0).assign(action="wait")


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (changed("action", 2, None), "row 2: action is blank, which only an episode's last row may be"),
        (changed("reward", 2, None), "row 2: reward is blank or NaN, unlike that of row 0"),
        (stays(0).assign(reward=np.nan), "reward is blank or NaN where its episode ends"),
        (changed("action", 2, "wait"), "row 2: action is 'wait', which is not a number"),
        (changed("action", 2, "Wait", WORDY), "holds both 'Wait' and 'wait'"),
        (changed("terminated", 2, "died"), "terminated is 'died'"),
        (stays(0).assign(step="01/02/2024"), "days and months could be either way round"),
        (stays(0).assign(step=pd.Timestamp("2024-01-01")), "has the time of row 0 twice"),
        (stays(0).assign(step=stays(0).step + stays(0).episode % 4), "75% of the episodes begin at a later step"),
        (DATED[::-1], "day goes back within episodes; to order the rows by it, map it to 'step'"),
        (stays(0).assign(reward=lambda rows: rows.step.clip(0, 1)).drop(columns="step")[1:], "begins in mid-episode"),
        ([DATED[DATED.day > "1970-02-01"], DATED[DATED.day <= "1970-02-01"]], "list the tables in time order"),
        ([stays(0).query("day < 31"), stays(0).query("day >= 30")], r"has step \d+ twice"),
    ],
    ids=range(13),
)
def test_what_is_ambiguous_is_named(log, message):
    with pytest.raises(ValueError, match=message):
        evaluate("behavior", log)


def test_ids_and_states_are_read_as_they_are_meant():
    log, expected = stays(0), evaluate(np.zeros_like, stays(0)).value
    for given in (
        [log.query("day < 30"), log.query("day >= 30").astype({"episode": float})],
        log.assign(step=pd.to_timedelta(4 * log.step, "h"))[::-1],
        log.assign(observation=pd.cut(log.observation, 15)),
        log.assign(observation=log.observation.map("{}-up".format).str.replace("up", "99")),
    ):
        assert evaluate(lambda state: 0, given).value == pytest.approx(expected)
    items = log.assign(action=887_123)
    assert "make their column categorical" in evaluate(lambda state: 887_123, items).caveat
    assert evaluate(lambda state: 887_123, items.astype({"action": "category"})).value == pytest.approx(expected)


def test_a_damaged_archive_is_named(tmp_path):
    stays(0).to_csv(path := tmp_path / "log.csv.gz")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"log\.csv\.gz is broken"):
        evaluate("behavior", path)


def test_words_have_numbers_only_as_categories():
    table = np.tile([[0.0, 2.0]], (15, 1))
    with pytest.raises(ValueError, match="nothing says which number 'wait' has"):
        evaluate(table, WORDY)
    with pytest.raises(ValueError, match="nothing says which number"):
        read_log(WORDY, Discrete(15), Discrete(2))
    ordered = WORDY.assign(action=pd.Categorical(WORDY.action, ["treat", "wait"]))
    assert evaluate(table, ordered).value == evaluate(table, stays(0).assign(action=1)).value


@pytest.mark.parametrize(
    ("observations", "expected"),
    [
        ({"observation": [2, 5]}, Discrete(6)),
        ({"observation": [-2, 5]}, Discrete(8, start=-2)),
        ({"observation": [0.5, 2]}, Box(0.5, 2, (1,), np.float64)),
        ({"observation_0": [1, 2], "observation_1": [0, 4]}, MultiDiscrete([2, 5], start=[1, 0])),
        ({"observation_0": [0, 999], "observation_1": [0, 999]}, Box(0, 999, (2,), np.float64)),
    ],
)
def test_spaces_are_the_least_that_hold_the_table(observations, expected):
    log = pd.DataFrame(observations | {"action": [0, 2], "reward": 0})
    assert inferred_spaces([log], Layout()) == (expected, Discrete(3), 2)


@pytest.mark.parametrize("env_id", [LAKE, "CartPole-v1"])
@pytest.mark.parametrize("sparse", [False, True])
def test_reset_rows_in_every_form(env_id, sparse):
    log, spaces = vector_log(env_id, gym.vector.AutoresetMode.NEXT_STEP)
    log["reward"] = 1.0 * log.terminated if sparse else 1.0 - log.after_end
    ends = (log.terminated | log.truncated).to_numpy()
    log = log[: np.flatnonzero(ends)[-1] + 1].assign(episode=lambda rows: rows.after_end.cumsum())
    clean = evaluate("behavior", log[~log.after_end], **spaces)
    names = ["observation", "action", "reward", "next_observation", "terminated", "truncated"]
    transitions = Transitions(*(log[name].tolist() for name in names))
    interleaved = log.iloc[np.argsort(log.groupby("episode").cumcount().to_numpy() + 3 * log.episode, kind="stable")]
    for given in (interleaved, log.drop(columns=["next_observation", "episode"]), transitions):
        estimate = evaluate("behavior", given, **spaces)
        assert (estimate.value, estimate.n_transitions) == (pytest.approx(clean.value), clean.n_transitions)
        assert "only reset the env" in estimate.caveat

    def streamed(batches):
        return fed(Evaluator(*spaces.values(), "behavior"), *batches).estimate()

    assert "only reset the env" in streamed(read_log(log, *spaces.values())).caveat
    for size in (7, len(log)):
        assert (
            "would be taken for a start" in streamed(transitions[i : i + size] for i in range(0, len(log), size)).note
        )
    assert streamed([transitions[~log.after_end.to_numpy()]]).bounded


@pytest.mark.parametrize("seed", range(20))
def test_real_first_steps_that_pay_nothing_are_kept(seed):
    log, rng = stays(seed), np.random.default_rng(seed)
    noise, many_starts = rng.normal(size=len(log)), log.observation + 15 * rng.integers(5000, size=len(log))
    for observation in (log.observation, noise, noise + 3 * log.step.clip(0, 1), many_starts):
        assert evaluate("behavior", log.assign(observation=observation)).n_transitions == len(log)
