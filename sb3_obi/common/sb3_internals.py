"""Every use of something that Stable-Baselines3, or torch, does not promise to keep.

That is their private attributes and the names in ``callback.locals``. ``tests/common/test_sb3_internals.py`` pins them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch

_FORWARD_METHODS = {"forward", "forward_actor", "extract_features", "get_distribution"}
_FORWARD_METHODS |= {"_get_action_dist_from_latent", "get_action_dist_params"}
_ACTING_METHODS = ("predict", "_predict", "forward", "get_distribution", "obs_to_tensor", "unscale_action")


@dataclass(slots=True)
class EnvStep:
    """One step of a VecEnv. SB3 changes these objects later, so copy what you keep."""

    actions: Array
    new_observations: Batch
    rewards: Array
    dones: Array
    infos: list[dict[str, Any]]
    action_masks: Array | None = None


def env_step(local_variables: dict[str, Any], on_policy: bool) -> EnvStep:
    """The step that a callback is being told of. The env may have changed the actions that it was sent in place, so
    these are the model's own copy; see ``as_executed``.
    """
    names = local_variables
    actions = names["actions" if on_policy else "buffer_actions"]
    return EnvStep(
        actions, names["new_obs"], names["rewards"], names["dones"], names["infos"], names.get("action_masks")
    )


def dones(local_variables: dict[str, Any]) -> Array:
    return np.asarray(local_variables["dones"])


def total_timesteps(model: BaseAlgorithm) -> int:
    """The timestep at which this ``learn()`` is to end."""
    return model._total_timesteps


def n_updates(model: BaseAlgorithm) -> int:
    """Gradient steps so far; for PPO, passes over a rollout."""
    return model._n_updates


def batches_of_an_update(model: Any) -> tuple[int, int]:
    """The number of minibatches in each of ``n_updates``, and their size."""
    if hasattr(model, "replay_buffer"):
        return 1, model.batch_size
    n_rows = model.n_steps * model.n_envs
    size = min(getattr(model, "batch_size", None) or n_rows, n_rows)
    return -(-n_rows // size), size


def was_in_mid_rollout(model: BaseAlgorithm) -> bool:
    """An on-policy algorithm notes its progress only once a rollout is over."""
    return model._current_progress_remaining != 1 - model.num_timesteps / max(model._total_timesteps, 1)


def trains_with_masks(local_variables: dict[str, Any]) -> bool:
    return bool(local_variables.get("use_masking", True))


def as_executed(model: Any, actions: Array) -> Array:
    """What the env was sent, for the model's own copy of some actions."""
    space = model.action_space
    if not isinstance(space, Box):
        return actions
    shaped = actions.astype(np.float32).reshape(-1, *space.shape)
    # RecurrentPPO clips even a squashed action.
    rescales = hasattr(model, "replay_buffer") or (
        model.policy.squash_output and not hasattr(model, "_last_lstm_states")
    )
    return np.asarray(model.policy.unscale_action(shaped) if rescales else np.clip(shaped, space.low, space.high))


def is_stock(code: Any) -> bool:
    """Whether a method or class is the libraries' own."""
    return str(getattr(code, "__module__", "")).split(".")[0] in ("stable_baselines3", "sb3_contrib")


def acts_in_its_own_way(model: BaseAlgorithm) -> bool:
    """Whether an off-policy model has replaced a method that chooses its actions in training."""
    methods = [getattr(model, name, None) for name in ("_sample_action", "predict")]
    return all(methods) and not all(map(is_stock, methods))


def is_customised(model: BaseAlgorithm) -> bool:
    """Whether code of the user's comes between the network's outputs and the action."""
    heads = [getattr(model.policy, name) for name in ("q_net", "quantile_net", "actor") if hasattr(model.policy, name)]
    methods = [
        getattr(each, name) for each in (model, model.policy, *heads) for name in _ACTING_METHODS if hasattr(each, name)
    ]
    unusual = any(hasattr(each, "action_dist") and not has_usual_distribution(each) for each in (model.policy, *heads))
    return unusual or not all(map(is_stock, methods)) or any(map(is_altered, (model.policy, *heads)))


def has_usual_distribution(actor: Any) -> bool:
    """Whether it is one of the libraries' own, and squashes just where the policy says so."""
    distribution = getattr(actor, "action_dist", None)
    squashes = isinstance(distribution, SquashedDiagGaussianDistribution) or bool(getattr(distribution, "bijector", 0))
    return is_stock(type(distribution)) and squashes == actor.squash_output


def has_parameters(distribution: Any) -> bool:
    return bool(getattr(distribution, "distribution", None) or getattr(distribution, "distributions", None))


def sampled_log_probs(local_variables: dict[str, Any]) -> list[float]:
    """An on-policy algorithm's own log-probabilities, which ignore clipping."""
    log_probs: list[float] = local_variables["log_probs"].tolist()
    return log_probs


def exploration_mark(model: BaseAlgorithm) -> object:
    """DQN and its kin draw each random action from the action space, so while this stays equal they have taken none."""
    space = model.action_space
    if type(space) is not Discrete or "sample" in vars(space) or space._np_random is None:
        return object()
    return space._np_random, space._np_random.bit_generator.state


def last_observations(model: BaseAlgorithm) -> Batch:
    """The observations before the present step, as the policy saw them."""
    return model._last_obs


def n_recent_episodes(model: BaseAlgorithm) -> int:
    """Those that ``ep_rew_mean`` averages."""
    return int(model._stats_window_size)


def reduced_model(item: object) -> tuple[Any, ...] | None:
    """How a model is pickled: without what holds data or is tied to this process. None for anything else."""
    if not isinstance(item, BaseAlgorithm):
        return None
    left_out = ("env", "_vec_normalize_env", "replay_buffer", "rollout_buffer", "_logger", "_episode_storage")
    return object.__new__, (type(item),), vars(item) | dict.fromkeys(left_out)


def is_altered(module: torch.nn.Module) -> bool:
    """Whether it has hooks, as for pruning, or its own version of a method on the way to an action."""
    return bool(module._forward_hooks or module._forward_pre_hooks or vars(module).keys() & _FORWARD_METHODS)


def position(model: Any) -> tuple[Any, ...] | None:
    """Objects that are replaced whenever the model's env is stepped or reset; None if there are none."""
    env = model.get_env().unwrapped
    if isinstance(env, DummyVecEnv):
        return model._last_obs, env, getattr(env, "actions", None), *env.reset_infos
    return (model._last_obs, env, env.reset_infos) if isinstance(env, SubprocVecEnv) else None


def last_lstm_states(model: Any) -> dict[int, tuple[torch.Tensor, ...]]:
    """By env, the actor's hidden and cell states before the present step, each (layers, 1, size)."""
    return {e: tuple(part[:, e : e + 1] for part in model._last_lstm_states.pi) for e in range(model.n_envs)}


def last_episode_starts(model: BaseAlgorithm) -> Array:
    """Kept current only by on-policy algorithms."""
    return np.array(model._last_episode_starts, dtype=bool)


def observations_before_normalizing(model: BaseAlgorithm) -> Batch:
    """Saved with the model. Without VecNormalize: None on-policy, and the last observation but one off-policy."""
    return model._last_original_obs


def noises_by_env(model: Any) -> list[ActionNoise]:
    """Or one for all envs; none for an on-policy algorithm, which ignores the attribute."""
    noise = model.action_noise if hasattr(model, "replay_buffer") else None
    return list(noise.noises) if isinstance(noise, VectorizedActionNoise) else [] if noise is None else [noise]


def noise_parameters(noise: Any) -> tuple[Array, Array]:
    """The mean and sigma of Gaussian or Ornstein-Uhlenbeck noise, on the [−1, 1] scale."""
    return np.ravel(noise._mu), np.ravel(noise._sigma)


def noise_dynamics(noise: Any) -> tuple[float, float]:
    """θ and dt of Ornstein-Uhlenbeck noise."""
    return noise._theta, noise._dt


def sde_latent(distribution: Any) -> Any:
    """The features that gSDE multiplies by its noise matrix."""
    return distribution._latent_sde
