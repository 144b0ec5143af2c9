"""Draw SB3's exploration noise from our own generator. It depends on earlier steps, so it has no density."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array
from sb3_obi.policies.base import Context


def _episodes(context: Context, n_rows: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's index, with a dict for the noise's state that lasts until the row's episode ends."""
    envs = range(n_rows) if context.env_indices is None else context.env_indices
    for row, env in enumerate(envs):
        # The keys are negative because a recurrent network keeps its own state under the env's index.
        key = -1 - int(env)
        if context.episode_starts is None or context.episode_starts[row] or key not in context.memory:
            context.memory[key] = {}
        yield row, context.memory[key]


def sde_noise(latent: Array, std: Array, held_for: float, context: Context, rng: np.random.Generator) -> Array:
    """Return gSDE's noise for each row. A new matrix is drawn for each episode, and after every ``held_for`` steps."""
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
    """Return the noise that an off-policy algorithm adds to its actions, on the [−1, 1] scale.

    The training envs may have different noises, so each episode takes one of them at random.
    """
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
