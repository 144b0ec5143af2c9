"""Run the networks of SB3's policies without changing them or drawing from a global generator."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common import distributions as sb3_distributions
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import maybe_transpose
from stable_baselines3.sac import policies as sac_policies
from stable_baselines3.td3.policies import TD3Policy

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.common.spaces import Batch, take
from sb3_obi.policies.base import Context
from sb3_obi.policies.sb3.plain_mlp import PlainMlp, plain_layers

NEEDS_EPISODE = "a recurrent policy depends on the episode so far, not on one observation"
_INPUTS_PER_PASS = 2**20


@dataclass(frozen=True)
class Head:
    """A network's output for a batch, one row per observation.

    :param mean: Q-values, logits (all components side by side), or the mean of a continuous action
    :param std: Its standard deviation; None for a deterministic actor
    :param sde_latent: With gSDE, the noise is ``sde_latent @ matrix``, and ``std`` is that matrix's
    """

    mean: Array
    std: Array | None = None
    sde_latent: Array | None = None


def has_q_values(network: object) -> bool:
    return hasattr(network, "q_net") or hasattr(network, "quantile_net")


def is_recurrent(network: object) -> bool:
    return hasattr(network, "lstm_actor")


def takes_masks(model: BaseAlgorithm) -> bool:
    return "action_masks" in inspect.signature(model.predict).parameters


def is_readable(network: object) -> bool:
    known = has_q_values(network) or hasattr(network, "get_distribution") or hasattr(network, "actor")
    # SBX's policies are torch modules around networks that are not.
    return known and all(isinstance(part, torch.nn.Module) for part in (network, getattr(network, "actor", network)))


@contextmanager
def evaluating(network: torch.nn.Module) -> Iterator[None]:
    """No gradients and no dropout. The modes, the buffers and the global generators are put back after."""
    modes = {module: module.training for module in network.modules()}
    buffers = [(module, name, held, held.clone()) for module in modes for name, held in module.named_buffers("", False)]
    try:
        for module in filter(modes.get, modes):
            module.training = False
        with torch.no_grad(), global_generators_kept():
            yield
    finally:
        for module, training in modes.items():
            vars(module)["training"] = training
        for module, name, held, values in buffers:
            # An expanded or sparse buffer cannot be written to, by the network or by us.
            if held.layout == torch.strided and not torch.equal(held, values):
                held.data.copy_(values)
            setattr(module, name, held)


def to_tensors(observations: Batch, space: Any, device: torch.device | str) -> Any:
    if isinstance(observations, dict):
        return {key: to_tensors(part, space[key], device) for key, part in observations.items()}
    return torch.tensor(maybe_transpose(np.asarray(observations), space), device=device)


def n_rows(observations: Batch) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


def passes(observations: Batch) -> Iterator[slice]:
    """Cut a batch so that no forward pass needs much memory."""
    parts = list(observations.values()) if isinstance(observations, dict) else [observations]
    length = min(4096, max(1, _INPUTS_PER_PASS * len(parts[0]) // max(sum(map(np.size, parts)), 1)))
    return (slice(first, first + length) for first in range(0, len(parts[0]), length))


def runner(network: Any) -> Callable[[Batch, Context], Head]:
    """It serves until the network's layers are replaced or altered."""
    if not (layers := plain_layers(network)):
        return partial(_run_in_torch, network)
    mlp = PlainMlp(layers, network.observation_space)
    if isinstance(network, sac_policies.SACPolicy):
        return partial(_run_plain_sac, mlp, PlainMlp([network.actor.mu]), PlainMlp([network.actor.log_std]))
    has_noise = isinstance(network.action_space, Box) and not isinstance(network, TD3Policy)
    return partial(_run_plain, mlp, network.log_std.data.numpy() if has_noise else None)


def _run_plain_sac(trunk: PlainMlp, mean: PlainMlp, log_std: PlainMlp, observations: Batch, context: Context) -> Head:
    hidden = trunk(observations)
    return Head(mean(hidden), np.exp(log_std(hidden).clip(sac_policies.LOG_STD_MIN, sac_policies.LOG_STD_MAX)))


def _run_plain(mlp: PlainMlp, log_std: Array | None, observations: Batch, context: Context) -> Head:
    mean = mlp(observations)
    return Head(mean, None if log_std is None else np.exp(log_std[None], dtype=np.float64).repeat(len(mean), axis=0))


def _run_in_torch(network: Any, observations: Batch, context: Context) -> Head:
    with evaluating(network):
        if is_recurrent(network):
            return _run_recurrent(network, observations, context)
        space, device = network.observation_space, network.device
        inputs = (to_tensors(take(observations, rows), space, device) for rows in passes(observations))
        return join([_forward(network, part) for part in inputs])


def _array(tensor: torch.Tensor) -> Array:
    return tensor.cpu().numpy().astype(np.float64)


def _forward(network: Any, inputs: Any) -> Head:
    if hasattr(network, "q_net"):
        return Head(_array(network.q_net(inputs)))
    if hasattr(network, "quantile_net"):
        return Head(_array(network.quantile_net(inputs).mean(dim=1)))
    if hasattr(network, "get_distribution"):
        return read(network, network.get_distribution(inputs))
    actor = network.actor
    if not hasattr(actor, "get_action_dist_params"):
        return Head(_array(actor(inputs)))
    mean, log_std, extra = actor.get_action_dist_params(inputs)
    if extra:
        return Head(_array(mean), _array(actor.get_std()), _array(extra["latent_sde"]))
    return Head(_array(mean), _array(log_std.exp()))


def read(network: Any, distribution: Any) -> Head:
    inner = distribution.distributions if hasattr(distribution, "distributions") else distribution.distribution
    if isinstance(distribution, sb3_distributions.StateDependentNoiseDistribution):
        latent = sb3_internals.sde_latent(distribution)
        return Head(_array(inner.loc), _array(distribution.get_std(network.log_std)), _array(latent))
    if isinstance(inner, torch.distributions.Normal):
        return Head(_array(inner.loc), _array(inner.scale))
    components = inner if isinstance(inner, list) else [inner]
    components = [getattr(component, "distribution", component) for component in components]
    return Head(_array(torch.cat([component.logits for component in components], dim=1)))


def join(heads: list[Head], order: slice | Array = slice(None)) -> Head:
    if len(heads) == 1:
        return heads[0]
    by_row = ["mean", "sde_latent"] if heads[0].sde_latent is not None else ["mean", "std"]
    present = [name for name in by_row if getattr(heads[0], name) is not None]
    joined = {name: np.concatenate([getattr(head, name) for head in heads])[order] for name in present}
    return replace(heads[0], **joined)


def _run_recurrent(network: Any, observations: Batch, context: Context) -> Head:
    if context.env_indices is None or context.episode_starts is None:
        raise ValueError(NEEDS_EPISODE)
    envs, starts = context.env_indices, context.episode_starts
    blank = (torch.zeros(network.lstm_hidden_state_shape, device=network.device),) * 2

    def run_sequences(rows: Array, first_rows: Array) -> Head:
        before = [blank if starts[row] else context.memory.get(int(envs[row]), blank) for row in first_rows]
        state = tuple(torch.cat(parts, dim=1) for parts in zip(*before, strict=True))
        inputs = to_tensors(take(observations, rows), network.observation_space, network.device)
        distribution, after = network.get_distribution(inputs, state, torch.zeros(len(rows), device=network.device))
        for position, row in enumerate(first_rows):
            context.memory[int(envs[row])] = tuple(part[:, position : position + 1] for part in after)
        return read(network, distribution)

    if len(np.unique(envs)) == len(envs):
        return run_sequences(np.arange(len(envs)), np.arange(len(envs)))
    order = np.argsort(envs, kind="stable")
    cuts = np.flatnonzero(starts[order][1:] | (np.diff(envs[order]) != 0)) + 1
    return join([run_sequences(rows, rows[:1]) for rows in np.split(order, cuts)], np.argsort(order))
