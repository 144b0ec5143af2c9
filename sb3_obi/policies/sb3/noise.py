"""Exploration noise with memory, redrawn from our own generator. It can be run, but gives no ratios."""

from typing import Any

import numpy as np
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array
from sb3_obi.policies.base import Context


def _episodes(context: Context, n_rows: int) -> list[tuple[int, dict[str, Any]]]:
    """Each row, with a place for notes that lasts until its episode ends."""
    envs = range(n_rows) if context.env_indices is None else context.env_indices
    notes = []
    for row, env in enumerate(envs):
        # Negative keys stay clear of a recurrent network's.
        key = -1 - int(env)
        if context.episode_starts is None or context.episode_starts[row] or key not in context.memory:
            context.memory[key] = {}
        notes.append((row, context.memory[key]))
    return notes


def sde_noise(latent: Array, std: Array, held_for: float, context: Context, rng: np.random.Generator) -> Array:
    """gSDE's noise. A new matrix is drawn for each episode, and after every ``held_for`` steps."""
    noise = np.empty((len(latent), std.shape[1]))
    for row, notes in _episodes(context, len(latent)):
        if notes.get("age", held_for) >= held_for:
            notes.update(matrix=rng.normal(0, std), age=0)
        noise[row] = latent[row] @ notes["matrix"]
        notes["age"] += 1
    return noise


def action_noise(
    noises: list[ActionNoise], shape: tuple[int, int], context: Context, rng: np.random.Generator
) -> Array:
    """What an off-policy algorithm adds to its actions, on the [−1, 1] scale. An episode has that of a random env."""
    values = np.empty(shape)
    for row, notes in _episodes(context, shape[0]):
        if "kind" not in notes:
            notes["kind"] = noises[rng.integers(len(noises))]
        values[row] = notes["noise"] = _next_noise(notes["kind"], notes.get("noise"), shape[1], rng)
    return values


def _next_noise(noise: ActionNoise, previous: Array | None, size: int, rng: np.random.Generator) -> Array:
    if type(noise) not in (NormalActionNoise, OrnsteinUhlenbeckActionNoise):
        raise ValueError(f"{type(noise).__name__} cannot be reproduced; evaluate the target 'greedy' instead")
    mean, sigma = sb3_internals.noise_parameters(noise)
    if not isinstance(noise, OrnsteinUhlenbeckActionNoise):
        return rng.normal(mean, sigma, size)
    theta, dt = sb3_internals.noise_dynamics(noise)
    if previous is None:
        previous = np.zeros(size) if noise.initial_noise is None else noise.initial_noise
    return np.asarray(previous + theta * (mean - previous) * dt + rng.normal(0, sigma * np.sqrt(dt), size))
