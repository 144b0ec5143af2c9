"""Every use of a detail that Stable-Baselines3 or torch does not promise to keep.

These are their private attributes and the names in ``callback.locals``. ``tests/common/test_sb3_internals.py`` checks
them, so that a change in SB3 fails there first.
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

_FORWARD_METHODS = {
    "forward",
    "forward_actor",
    "extract_features",
    "get_distribution",
    "_get_action_dist_from_latent",
    "get_action_dist_params",
}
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


def env_step(names: dict[str, Any], on_policy: bool) -> EnvStep:
    """Return the step that a callback is being told of, given its ``locals``.

    The actions are the model's own copy, because an env may change those that it was sent. See ``as_executed``.
    """
    actions = names["actions" if on_policy else "buffer_actions"]
    return EnvStep(
        actions, names["new_obs"], names["rewards"], names["dones"], names["infos"], names.get("action_masks")
    )


def dones(local_variables: dict[str, Any]) -> Array:
    """Return which envs ended an episode at this step, given a callback's ``locals``."""
    return np.asarray(local_variables["dones"])


def total_timesteps(model: BaseAlgorithm) -> int:
    """Return the timestep at which the present ``learn()`` is to end."""
    return model._total_timesteps


def n_updates(model: BaseAlgorithm) -> int:
    """Return the number of gradient steps so far; for PPO, the number of passes over a rollout."""
    return model._n_updates


def batches_of_an_update(model: Any) -> tuple[int, int]:
    """Return the number of minibatches in each update that ``n_updates`` counts, and their size."""
    if hasattr(model, "replay_buffer"):
        return 1, model.batch_size
    n_rows = model.n_steps * model.n_envs
    size = min(getattr(model, "batch_size", None) or n_rows, n_rows)
    return -(-n_rows // size), size


def was_in_mid_rollout(model: BaseAlgorithm) -> bool:
    """Return whether a model was saved during a rollout. On-policy algorithms note their progress only after one."""
    return model._current_progress_remaining != 1 - model.num_timesteps / max(model._total_timesteps, 1)


def trains_with_masks(local_variables: dict[str, Any]) -> bool:
    """Return whether ``learn()`` uses action masks, given a callback's ``locals``."""
    return bool(local_variables.get("use_masking", True))


def as_executed(model: Any, actions: Array) -> Array:
    """Return the actions that the env was sent, given the model's own copy, which is not yet clipped or rescaled."""
    space = model.action_space
    if not isinstance(space, Box):
        return actions
    shaped = actions.astype(np.float32).reshape(-1, *space.shape)
    # RecurrentPPO clips its action even if the policy has squashed it.
    rescales = hasattr(model, "replay_buffer") or (
        model.policy.squash_output and not hasattr(model, "_last_lstm_states")
    )
    return np.asarray(model.policy.unscale_action(shaped) if rescales else np.clip(shaped, space.low, space.high))


def is_stock(code: Any) -> bool:
    """Return whether a method or class comes from SB3 or sb3-contrib, and not from the user."""
    return str(getattr(code, "__module__", "")).split(".")[0] in ("stable_baselines3", "sb3_contrib")


def acts_in_its_own_way(model: BaseAlgorithm) -> bool:
    """Return whether an off-policy model overrides a method that chooses its actions in training."""
    methods = [getattr(model, name, None) for name in ("_sample_action", "predict")]
    return all(methods) and not all(map(is_stock, methods))


def is_customised(model: BaseAlgorithm) -> bool:
    """Return whether any of the user's code comes between the network's outputs and the action."""
    modules = [model.policy, actor_of(model.policy)]
    methods = [getattr(each, name) for each in (model, *modules) for name in _ACTING_METHODS if hasattr(each, name)]
    unusual = any(hasattr(each, "action_dist") and not has_usual_distribution(each) for each in modules)
    return unusual or not all(map(is_stock, methods)) or any(map(is_altered, modules))


def actor_of(network: Any) -> Any:
    """Return the module of a policy that chooses actions: its Q-network or its actor, or else the whole policy."""
    return next(
        (getattr(network, name) for name in ("q_net", "quantile_net", "actor") if hasattr(network, name)), network
    )


def has_usual_distribution(actor: Any) -> bool:
    """Return whether an actor's distribution is one of SB3's, and squashes actions just if the actor says it does."""
    distribution = getattr(actor, "action_dist", None)
    squashes = isinstance(distribution, SquashedDiagGaussianDistribution) or bool(getattr(distribution, "bijector", 0))
    return is_stock(type(distribution)) and squashes == actor.squash_output


def has_parameters(distribution: Any) -> bool:
    """Return whether one of SB3's distribution objects has been used, and so holds the parameters of that use."""
    return bool(getattr(distribution, "distribution", None) or getattr(distribution, "distributions", None))


def sampled_log_probs(local_variables: dict[str, Any]) -> list[float]:
    """Return the log-probabilities that an on-policy algorithm gave this step's actions. They ignore clipping."""
    log_probs: list[float] = local_variables["log_probs"].tolist()
    return log_probs


def exploration_mark(model: BaseAlgorithm) -> object:
    """Return a value that stays equal for as long as a DQN takes no random action.

    DQN and its kin draw each random action from the action space, so this is the state of that space's generator.
    """
    space = model.action_space
    if type(space) is not Discrete or "sample" in vars(space) or space._np_random is None:
        return object()
    return space._np_random, space._np_random.bit_generator.state


def last_observations(model: BaseAlgorithm) -> Batch:
    """Return the observations before the present step, as the policy saw them."""
    return model._last_obs


def n_recent_episodes(model: BaseAlgorithm) -> int:
    """Return the number of episodes that ``ep_rew_mean`` averages."""
    return int(model._stats_window_size)


def reduced_model(item: object) -> tuple[Any, ...] | None:
    """Say how to pickle a model without its env, buffers and logger. Return None for any other object."""
    if not isinstance(item, BaseAlgorithm):
        return None
    left_out = ("env", "_vec_normalize_env", "replay_buffer", "rollout_buffer", "_logger", "_episode_storage")
    return object.__new__, (type(item),), vars(item) | dict.fromkeys(left_out)


def is_altered(module: torch.nn.Module) -> bool:
    """Return whether a module has hooks, as for pruning, or has had a method of its forward pass replaced."""
    return bool(module._forward_hooks or module._forward_pre_hooks or vars(module).keys() & _FORWARD_METHODS)


def position(model: Any) -> tuple[Any, ...] | None:
    """Return some objects that are replaced whenever the model's env is stepped or reset.

    If two calls return the very same objects, the env has not moved. Other kinds of VecEnv give None.
    """
    env = model.get_env().unwrapped
    if isinstance(env, DummyVecEnv):
        return model._last_obs, getattr(env, "actions", None), *env.reset_infos
    return (model._last_obs, env.reset_infos) if isinstance(env, SubprocVecEnv) else None


def last_lstm_states(model: Any) -> dict[int, tuple[torch.Tensor, ...]]:
    """Return the actor's hidden and cell states before the present step, by env. Each is (layers, 1, size)."""
    return {e: tuple(part[:, e : e + 1] for part in model._last_lstm_states.pi) for e in range(model.n_envs)}


def last_episode_starts(model: BaseAlgorithm) -> Array:
    """Return which envs began an episode at the present step. Only on-policy algorithms keep track of this."""
    return np.array(model._last_episode_starts, dtype=bool)


def observations_before_normalizing(model: BaseAlgorithm) -> Batch:
    """Return the last observations as they were before VecNormalize scaled them. They are saved with the model.

    Without VecNormalize, an on-policy model has None, and an off-policy one has its last observations but one.
    """
    return model._last_original_obs


def noises_by_env(model: Any) -> list[ActionNoise]:
    """Return an off-policy model's action noise for each env, or one that all share, or an empty list."""
    noise = model.action_noise if hasattr(model, "replay_buffer") else None
    return list(noise.noises) if isinstance(noise, VectorizedActionNoise) else [] if noise is None else [noise]


def noise_parameters(noise: Any) -> tuple[Array, Array]:
    """Return the mean and sigma of Gaussian or Ornstein-Uhlenbeck noise, on the [−1, 1] scale."""
    return np.ravel(noise._mu), np.ravel(noise._sigma)


def noise_dynamics(noise: Any) -> tuple[float, float]:
    """Return θ and dt of Ornstein-Uhlenbeck noise."""
    return noise._theta, noise._dt


def sde_latent(distribution: Any) -> Any:
    """Return the features that gSDE multiplies by its noise matrix."""
    return distribution._latent_sde
