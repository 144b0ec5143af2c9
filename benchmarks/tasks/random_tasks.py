"""Random tasks with exact values, and one data set from each.

Beneath each task is a small Markov chain over a visible state, a hidden one and the time, so that backward induction
gives its value. What the observations show of it, and how the data were recorded, vary from task to task.
"""

from dataclasses import dataclass

import numba
import numpy as np
from gymnasium.spaces import Box, Discrete
from scipy import special, stats

from sb3_obi import Evaluator, Policy, Transitions

TRAITS = {
    "observations": ("finite", "Box"),
    "sensors": ("relevant", "some irrelevant"),
    "state": ("shown", "partly hidden"),
    "clock": ("shown", "hidden"),
    "actions": ("discrete", "Gaussian"),
    "lengths": ("equal", "unequal"),
    "rewards": ("dense", "final", "late", "skewed", "offset"),
    "target": ("on-policy", "near", "far", "greedy", "rare action"),
    "data": ("whole episodes", "stopped envs", "cut by rows"),
    "gamma": ("below 1", "1"),
}
MOST_STEPS = 150_000
N_DIGITS = 3
"""The values of a finite observation's irrelevant sensor."""


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


@dataclass
class StatePolicy(Policy):
    """``table`` holds, by visible state, each action's chance; or for Gaussian actions of unit variance, the mean."""

    table: np.ndarray
    sample = None

    def log_prob(self, observations, actions, context=None):
        states = (observations[:, 0].astype(int) if observations.ndim > 1 else observations) % len(self.table)
        if self.table.ndim == 1:
            return stats.norm.logpdf(actions[:, 0] - self.table[states])
        with np.errstate(divide="ignore"):
            return np.log(self.table[states, actions])

    @property
    def choices(self):
        """A Gaussian action matters by its sign."""
        return self.table if self.table.ndim > 1 else special.ndtr(np.outer(self.table, [-1, 1]))


class Task:
    """Visible state 0 is met only at the start. Arrays are indexed by hidden state, visible state and choice."""

    longest = 300

    def __init__(self, seed, **fixed):
        rng = self.rng = np.random.default_rng([seed, 21])
        traits = {name: options[rng.integers(len(options))] for name, options in TRAITS.items()} | fixed
        if traits["target"] == "greedy":
            traits["actions"] = "discrete"
        self.traits = traits
        self.length = int(log_uniform(rng, 1, self.longest))
        self.n_episodes = int(log_uniform(rng, 30, min(5000, MOST_STEPS / self.length)))
        self.gamma = 1.0 if traits["gamma"] == "1" else float(rng.choice([0.9, 0.99, 0.999]))
        self.limit = self.length if traits["lengths"] == "equal" else 10 * self.length
        self.n_states = int(log_uniform(rng, 3, 30))
        self.n_choices = int(rng.integers(2, 5)) if traits["actions"] == "discrete" else 2
        self._draw_dynamics()
        self._draw_policies()

    def _draw_dynamics(self):
        rng, n_hidden = self.rng, 1 if self.traits["state"] == "shown" else 3
        shape = (n_hidden, self.n_states, self.n_choices)
        self.start = rng.dirichlet(np.ones(self.n_states)) / 2 + np.eye(self.n_states)[0] / 2
        moves = rng.dirichlet(np.full(self.n_states - 1, log_uniform(rng, 0.1, 1)), shape)
        self.moves = np.concatenate([np.zeros((*shape, 1)), moves], axis=3)
        # The hidden state is sticky, and remembers choices: above all the first.
        change = np.where(np.arange(self.n_states) == 0, 0.8, min(1, log_uniform(rng, 0.3, 3) / self.length))
        towards = np.eye(n_hidden)[np.arange(self.n_choices) % n_hidden]
        self.hidden_moves = (1 - change)[:, None, None] * np.eye(n_hidden)[:, None, None] + change[
            :, None, None
        ] * towards
        effects = rng.normal(size=shape) + rng.normal(size=(n_hidden, 1, 1)) + rng.normal(size=self.n_choices) / 2
        self.reward = log_uniform(rng, 0.3, 10) * rng.normal() + effects
        self.noise = log_uniform(rng, 0.1, 2)
        self.ending = np.zeros(shape)
        if self.traits["lengths"] == "unequal":
            spread = np.exp(rng.normal(size=shape) / 2 + 0.7 * rng.normal(size=(n_hidden, 1, 1)))
            self.ending = np.minimum(spread / self.length, 0.9)

    def _draw_policies(self):
        """Near and far are by the χ² divergence between whole episodes."""
        rng, kind, shape = self.rng, self.traits["target"], (self.n_states, self.n_choices)
        divergence = {"near": log_uniform(rng, 0.05, 1), "far": log_uniform(rng, 2, 30)}.get(kind, 0)
        shift, rarely = np.sqrt(np.log1p(divergence) / self.length), log_uniform(rng, 0.01, 0.1)
        if self.traits["actions"] == "Gaussian":
            behavior = rng.normal(size=self.n_states) / 2
            target = behavior + shift * rng.choice([-1, 1], self.n_states, p=[0.2, 0.8])
            if kind == "rare action":
                behavior[0], target[0] = special.ndtri(rarely), special.ndtri(rng.uniform(0.2, 0.5))
        else:
            logits = rng.normal(size=shape) / 2
            tilt = rng.normal(size=shape) + rng.normal(size=self.n_choices)
            behavior, target = special.softmax([logits, logits + shift * tilt], axis=2)
            if kind == "greedy":
                target = np.eye(self.n_choices)[tilt.argmax(axis=1)]
                epsilon = min(1, log_uniform(rng, 0.3, 8) / self.length)
                behavior = (1 - epsilon) * target + epsilon / self.n_choices
            if kind == "rare action":
                for table, chance in ((behavior, rarely), (target, rng.uniform(0.3, 0.95))):
                    table[0] = (1 - chance) / (self.n_choices - 1)
                    table[0, 1] = chance
        if kind == "rare action":
            self.reward[:, 0, 1] += 3 * rng.normal() * np.sqrt(self.length)
        self.behavior, self.target = StatePolicy(behavior), StatePolicy(target)

    def _pays(self, times, ends):
        """Whether a step is rewarded."""
        kind = self.traits["rewards"]
        return ends if kind == "final" else times >= (int(0.6 * self.length) if kind == "late" else 0)

    @property
    def _offset(self):
        return 1000.0 * (self.traits["rewards"] == "offset")

    def value(self):
        """Exactly. Below γ = 1 it runs on past a time limit."""
        equal = self.traits["lengths"] == "equal"
        n_steps = self.limit if equal or self.gamma == 1 else int(min(200 * self.length, 25 / (1 - self.gamma)))
        values = np.zeros(self.ending.shape[:2])
        for t in reversed(range(n_steps)):
            ending = np.maximum(self.ending, equal and t == self.length - 1)
            later = (self.moves @ values.T * self.hidden_moves).sum(axis=3)
            q = self._pays(t, ending) * self.reward + self._offset + self.gamma * (1 - ending) * later
            values = (q * self.target.choices).sum(axis=2)
        return float(values.mean(axis=0) @ self.start)

    def sample(self):
        """The data, and the importance-weighted return of each finished episode in them."""
        rng, equal = self.rng, self.traits["lengths"] == "equal"
        tables = map(np.cumsum, (self.behavior.choices, self.moves, self.hidden_moves), [-1] * 3)
        n_envs, n_steps = self.n_episodes, 1
        if self.traits["data"] == "stopped envs":
            n_envs = int(log_uniform(rng, 2, min(256, self.n_episodes / 1.5)))
            n_steps = round(self.n_episodes * self.length / n_envs)
        walk = _walk(np.cumsum(self.start), *tables, self.ending, self.limit, equal, n_envs, n_steps, rng)
        envs, times, hidden, states, choices, next_states, terminated = walk.T
        terminated, episodes, n = terminated > 0, np.cumsum(times == 0) - 1, len(walk)
        actions = choices
        if self.traits["actions"] == "Gaussian":
            negative, draws = self.behavior.choices[states, 0], rng.random(n)
            quantiles = np.where(choices == 1, negative + draws * (1 - negative), draws * negative)
            actions = (self.behavior.table[states] + special.ndtri(quantiles))[:, None]
        rewards = self.reward[hidden, states, choices] + self.noise * rng.normal(size=n)
        if self.traits["rewards"] == "skewed":
            rewards *= rng.lognormal(-0.72, 1.2, n)
        rewards = self._pays(times, terminated) * rewards + self._offset
        here, there = self._observe(states, next_states, times)
        log_probs = self.behavior.log_prob(here, actions)
        truncated = (times == self.limit - 1) & ~terminated
        rows, envs, cut = self._recorded(envs, episodes, times, n_steps)
        data = Transitions(here, actions, rewards, there, terminated, truncated | cut, log_probs, envs)[rows]

        ratios = np.exp(self.target.log_prob(here, actions) - log_probs)
        products = np.concatenate([np.cumprod(part) for part in np.split(ratios, np.flatnonzero(times == 0)[1:])])
        returns = np.bincount(episodes, self.gamma**times * products * rewards)
        return data, returns[episodes[rows][(terminated | truncated)[rows]]]

    def _observe(self, states, next_states, times):
        rng, n = self.rng, len(states)
        irrelevant, clock = self.traits["sensors"] != "relevant", self.traits["clock"] == "shown"
        # Each episode has one more observation than it has steps.
        places = np.arange(n) + np.cumsum(times == 0) - 1
        visited, ages = np.zeros((2, places[-1] + 2), int)
        visited[places + 1], ages[places + 1] = next_states, times + 1
        visited[places] = states
        if self.traits["observations"] == "finite":
            extra = irrelevant * rng.integers(N_DIGITS, size=len(ages)) + N_DIGITS * clock * np.minimum(
                ages, self.length
            )
            self.observation_space = Discrete(self.n_states * N_DIGITS * (clock * self.length + 1))
            shown = visited + self.n_states * extra
        else:
            sensors = rng.normal(size=(self.n_states, 3))[visited] + rng.normal(size=(len(ages), 3)) / 10
            others = rng.normal(size=(len(ages), irrelevant * int(rng.integers(1, 20))))
            shown = np.column_stack([visited + rng.uniform(0.1, 0.9, len(ages)), sensors, others, *[ages] * clock])
            self.observation_space = Box(-np.inf, np.inf, shown.shape[1:], np.float64)
        return shown[places], shown[places + 1]

    def _recorded(self, envs, episodes, times, n_steps):
        """The rows that are kept, in order; and for every row, its env and whether the log cuts it short."""
        rng, lengths = self.rng, np.bincount(episodes)
        if self.traits["data"] == "stopped envs":
            clocks = np.arange(len(envs)) - np.searchsorted(envs, envs)
            rows = np.lexsort((envs, clocks))
            return rows[clocks[rows] < n_steps], envs, times < 0
        kept = np.full(len(lengths), self.limit)
        if self.traits["data"] == "cut by rows" and self.limit > self.length and rng.random() < 0.5:
            kept[:] = np.ceil(rng.uniform(2, 5) * self.length)
        elif self.traits["data"] == "cut by rows":
            kept = np.ceil(rng.uniform(0, 2 * self.limit, len(lengths)) / (1 if self.limit == self.length else 2))
        cut = (times == kept[episodes] - 1) & (times < lengths[episodes] - 1)
        return np.flatnonzero(times < kept[episodes]), 0 * envs, cut

    def evaluator(self, **settings):
        """After ``sample``."""
        gaussian = self.traits["actions"] == "Gaussian"
        actions = Box(-np.inf, np.inf, (1,), np.float64) if gaussian else Discrete(self.n_choices)
        return Evaluator(self.observation_space, actions, self.target, gamma=self.gamma, horizon=self.limit, **settings)


@numba.njit(cache=True)
def _pick(cumulative, rng):
    return np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right")


@numba.njit(cache=True)
def _walk(start, choices, moves, hidden_moves, ending, limit, ends_at_limit, n_envs, n_steps, rng):
    """Each env plays whole episodes until it has taken ``n_steps``."""
    rows = []
    for env in range(n_envs):
        first, t = len(rows), 0
        while t or len(rows) < first + n_steps:
            if not t:
                hidden, state = rng.integers(0, len(moves)), _pick(start, rng)
            choice = _pick(choices[state], rng)
            place = hidden, state, choice
            ends = rng.random() < ending[place] or (ends_at_limit and t == limit - 1)
            following = _pick(moves[place], rng)
            rows.append((env, t, hidden, state, choice, following, int(ends)))
            hidden, state, t = _pick(hidden_moves[place], rng), following, 0 if ends else (t + 1) % limit
    return np.array(rows)
