"""Random tasks in which one assumption is broken by a chosen amount, from not at all to plainly.

Each function takes a seed and a size, and yields pairs of a true value and its estimate.
"""

import copy
import math

import numpy as np
from scipy import special

from benchmarks.tasks.random_tasks import StatePolicy, Task

N_STEADY, N_AFTER = 8, 8
"""Reports before the env begins to change, and after."""
PARTS = 4
"""The env can change this many times between two reports."""


class ShortTask(Task):
    """Episodes are short enough for a report's 2,048 steps to hold dozens."""

    longest = 30


def estimate_from(task, *batches, seed, **settings):
    evaluator = task.evaluator(seed=seed, **settings)
    for batch in batches:
        evaluator.update(batch)
    return evaluator.estimate()


def moved(task, direction, amount):
    """A copy with its rewards moved along a direction, and its moves blended with others."""
    rewards, moves = direction
    other, share = copy.copy(task), min(amount, 1)
    other.reward, other.moves = task.reward + amount * rewards, (1 - share) * task.moves + share * moves
    return other


def direction_of_change(task):
    """It changes the rewards of some states and actions, and in half the tasks where they lead."""
    rng, shape = task.rng, task.reward.shape[1:]
    rewards = rng.choice([-1, 1]) * rng.exponential(size=shape) * (rng.random(shape) < 0.7)
    return rewards, np.roll(task.moves, 1, axis=1) if rng.random() < 0.5 else task.moves


def amount_for(task, direction, shift):
    """The amount that moves the target's value by about this much, up to a hundred times the rewards' spread."""
    slope = abs(moved(task, direction, 0.1).value() - task.value()) / 0.1
    return min(shift / (slope + 1e-12), 100)


def in_training(seed, size, drifts, **settings):
    """The env steps once, or drifts at each report, by ``size`` standard errors of one report's own estimate.

    The truth is the value in the env as it is at the report. Only the reports after the change began are yielded.
    """
    task = ShortTask(seed, data="whole episodes", sensors="relevant")
    task.n_episodes = math.ceil(2048 / task.length / PARTS)
    direction, begins = direction_of_change(task), N_STEADY * PARTS + task.rng.integers(PARTS)
    one_report = estimate_from(task, *[task.sample()[0] for _ in range(PARTS)], seed=seed)
    amount = amount_for(task, direction, size * np.nan_to_num(one_report.std_error))
    evaluator = task.evaluator(seed=seed, **settings)
    for part in range((N_STEADY + N_AFTER) * PARTS):
        progress = max(part + 1 - begins, 0) / PARTS if drifts else part >= begins
        present = moved(task, direction, amount * progress)
        evaluator.update(present.sample()[0])
        if (part + 1) % PARTS == 0:
            estimate = evaluator.report(["target"])["target"]
            if part >= begins:
                yield present.value(), estimate


def stepping_env(seed, size, **settings):
    return in_training(seed, size, drifts=False, **settings)


def drifting_env(seed, size, **settings):
    return in_training(seed, size, drifts=True, **settings)


def changing_behavior(seed, size, **settings):
    """Halfway through a log the behaviour moves away from the target, and the outcomes by ``size`` standard errors.

    The truth is the mean of the target's values in the two halves.
    """
    first = ShortTask(seed, data="whole episodes", sensors="relevant", actions="discrete")
    first.n_episodes = max(first.n_episodes // 2, 15)
    direction, early = direction_of_change(first), first.sample()[0]
    std_error = np.nan_to_num(estimate_from(first, early, seed=seed).std_error)
    second = moved(first, direction, amount_for(first, direction, size * std_error))
    tilt = first.rng.normal(size=first.n_choices) * 2 / math.sqrt(first.length)
    second.behavior = StatePolicy(special.softmax(np.log(first.behavior.table) + tilt, axis=1))
    yield (first.value() + second.value()) / 2, estimate_from(first, early, second.sample()[0], seed=seed, **settings)


def hidden_effect(seed, size, **settings):
    """A hidden state that remembers earlier actions has this share of its full effect on rewards, moves and ends."""
    task = Task(seed, observations="finite", actions="discrete", state="partly hidden")
    for name in ("reward", "moves", "ending"):
        table = getattr(task, name)
        setattr(task, name, table[:1] + size * (table - table[:1]))
    yield task.value(), estimate_from(task, task.sample()[0], seed=seed, **settings)


def one_start(seed, size, **settings):
    """Every episode starts in one state. With a size of 0, neither the moves nor the rewards have any noise."""
    task = Task(seed, state="shown", lengths="equal", rewards=("dense", "final", "late", "offset")[seed % 4])
    task.start = np.eye(task.n_states)[0]
    task.moves = (1 - size) * np.eye(task.n_states)[task.moves.argmax(axis=-1)] + size * task.moves
    task.noise *= size
    yield task.value(), estimate_from(task, task.sample()[0], seed=seed, **settings)


SWEEPS = {
    "An env that steps": (stepping_env, (0, 0.5, 1, 2, 4, 8, 30)),
    "An env that drifts": (drifting_env, (0.1, 0.3, 0.6, 1, 3, 10)),
    "A behaviour that changes with the outcomes": (changing_behavior, (0, 1, 3, 10, 30)),
    "A hidden effect": (hidden_effect, (0, 0.03, 0.1, 0.3, 1)),
    "One start state, and noise": (one_start, (0, 0.01, 0.1, 1)),
}
