"""Run the networks of SB3's policies in torch, without changing them or moving a global generator."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import distributions as sb3_distributions
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import maybe_transpose

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array
from sb3_obi.common.generators import global_generators_kept
from sb3_obi.common.spaces import Batch, Space, length, rows_per_batch, take
from sb3_obi.policies.base import Context

NEEDS_EPISODE = "a recurrent policy depends on the episode so far, not on one observation"


@dataclass(frozen=True)
class Output:
    """What a policy's network gives for a batch, with one row for each observation.

    :param mean: Q-values, logits (all components side by side), or the mean of a continuous action
    :param std: The standard deviation of a continuous action, in one row if all share it. None if it has no noise
    :param sde_latent: With gSDE, the noise is ``sde_latent @ matrix``, and ``std`` is that matrix's
    """

    mean: Array
    std: Array | None = None
    sde_latent: Array | None = None


def q_network(network: object) -> Any:
    """Return the module that gives a DQN's Q-values or a QR-DQN's quantiles, or None for other policies."""
    return getattr(network, "q_net", None) or getattr(network, "quantile_net", None)


def is_recurrent(network: object) -> bool:
    return hasattr(network, "lstm_actor")


def takes_masks(model: BaseAlgorithm) -> bool:
    return "action_masks" in inspect.signature(model.predict).parameters


def is_readable(network: object) -> bool:
    """Return whether a policy is a torch network of a kind that ``run`` knows."""
    known = q_network(network) or hasattr(network, "get_distribution") or hasattr(network, "actor")
    # SBX's policies are torch modules around networks that are not.
    return bool(known) and all(
        isinstance(part, torch.nn.Module) for part in (network, getattr(network, "actor", network))
    )


@contextmanager
def evaluating(network: torch.nn.Module) -> Iterator[None]:
    """Turn off gradients and dropout within the block, and then restore the modes, buffers and global generators."""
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
            # Expanded and sparse buffers cannot be written to, so they have not changed and are skipped.
            if held.layout == torch.strided and not torch.equal(held, values):
                held.data.copy_(values)
            setattr(module, name, held)


def to_tensors(observations: Batch, space: Any, device: torch.device | str) -> Any:
    """Return observations as the tensors that a network with this observation space takes."""
    if isinstance(observations, dict):
        return {key: to_tensors(part, space[key], device) for key, part in observations.items()}
    return torch.tensor(maybe_transpose(np.asarray(observations), space), device=device)


def passes(observations: Batch, space: Space) -> Iterator[slice]:
    """Yield slices that cut a batch into forward passes, none of which needs much memory."""
    size = rows_per_batch(space)
    return (slice(first, first + size) for first in range(0, length(observations), size))


def run(network: Any, observations: Batch, context: Context) -> Output:
    """Return the output of a policy's network. A recurrent one reads and updates its state in ``context.memory``."""
    with evaluating(network):
        if is_recurrent(network):
            return _run_recurrent(network, observations, context)
        space, device = network.observation_space, network.device
        inputs = (to_tensors(take(observations, rows), space, device) for rows in passes(observations, space))
        return join([_forward(network, part) for part in inputs])


def _array(tensor: torch.Tensor) -> Array:
    return tensor.cpu().numpy().astype(np.float64)


def _forward(network: Any, inputs: Any) -> Output:
    if hasattr(network, "q_net"):
        return Output(_array(network.q_net(inputs)))
    if hasattr(network, "quantile_net"):
        return Output(_array(network.quantile_net(inputs).mean(dim=1)))
    if hasattr(network, "get_distribution"):
        return read(network, network.get_distribution(inputs))
    actor = network.actor
    if not hasattr(actor, "get_action_dist_params"):
        return Output(_array(actor(inputs)))
    mean, log_std, extra = actor.get_action_dist_params(inputs)
    if extra:
        return Output(_array(mean), _array(actor.get_std()), _array(extra["latent_sde"]))
    return Output(_array(mean), _array(log_std.exp()))


def read(network: Any, distribution: Any) -> Output:
    """Return the parameters that one of SB3's distribution objects holds."""
    inner = distribution.distributions if hasattr(distribution, "distributions") else distribution.distribution
    if isinstance(distribution, sb3_distributions.StateDependentNoiseDistribution):
        latent = sb3_internals.sde_latent(distribution)
        return Output(_array(inner.loc), _array(distribution.get_std(network.log_std)), _array(latent))
    if isinstance(inner, torch.distributions.Normal):
        return Output(_array(inner.loc), _array(inner.scale))
    components = inner if isinstance(inner, list) else [inner]
    components = [getattr(component, "distribution", component) for component in components]
    return Output(_array(torch.cat([component.logits for component in components], dim=1)))


def join(outputs: list[Output], order: slice | Array = slice(None)) -> Output:
    """Return the outputs of several passes as one, with the rows in the given order."""
    if len(outputs) == 1:
        return outputs[0]
    # With gSDE, ``std`` belongs to the noise matrix, and not to the rows.
    by_row = ["mean", "std" if outputs[0].sde_latent is None else "sde_latent"]
    present = [name for name in by_row if getattr(outputs[0], name) is not None]
    joined = {name: np.concatenate([getattr(output, name) for output in outputs])[order] for name in present}
    return replace(outputs[0], **joined)


def _run_recurrent(network: Any, observations: Batch, context: Context) -> Output:
    """Run an LSTM policy on all envs at once if each has one row, and otherwise on one episode at a time."""
    if context.env_indices is None or context.episode_starts is None:
        raise ValueError(NEEDS_EPISODE)
    envs, starts = context.env_indices, context.episode_starts
    blank = (torch.zeros(network.lstm_hidden_state_shape, device=network.device),) * 2

    def run_sequences(rows: Array, first_rows: Array) -> Output:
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
