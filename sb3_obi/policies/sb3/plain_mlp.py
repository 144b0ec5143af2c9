"""Run SB3's default MLPs in NumPy, because torch's overhead is most of the cost of a pass over a few rows.

Measured in CPU time on one core, ``evaluate`` of PPO's MlpPolicy for 10,000 steps of one CartPole env takes 0.76 s this
way. It takes 1.2 s with the same layers in a bare ``torch.nn.Sequential``, and 5.2 s through ``networks.run``.
"""

from collections.abc import Callable
from functools import partial
from types import NoneType
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from stable_baselines3 import dqn, sac, td3
from stable_baselines3.common import distributions
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from torch import nn

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import MOST_BATCH_ROWS, Batch
from sb3_obi.policies.base import Context
from sb3_obi.policies.sb3 import networks

_LAYERS = {nn.Linear, nn.ReLU, nn.Tanh}
_ACTORS = {ActorCriticPolicy, dqn.policies.QNetwork, td3.policies.Actor, sac.policies.Actor}
_MODULES = _LAYERS | _ACTORS | {nn.Sequential, nn.Flatten, FlattenExtractor, MlpExtractor}
_DISTRIBUTIONS = {
    NoneType,
    distributions.CategoricalDistribution,
    distributions.DiagGaussianDistribution,
    distributions.SquashedDiagGaussianDistribution,
}


def plain_layers(network: Any) -> list[Any] | None:
    """Return the layers of a default MLP on the CPU, or None if the policy is anything else or has been customised.

    They lead from the observations to the Q-values, logits or mean actions, or for SAC to the input of its two heads.
    """
    actor, space = sb3_internals.actor_of(network), network.observation_space
    is_flat = type(space) is Discrete or (type(space) is Box and len(space.shape) == 1)
    if not (is_flat and type(actor) in _ACTORS and type(getattr(actor, "action_dist", None)) in _DISTRIBUTIONS):
        return None
    if any(type(module) not in _MODULES or sb3_internals.is_altered(module) for module in actor.modules()):
        return None
    heads = []
    if type(actor) is ActorCriticPolicy:
        layers = [*_unstacked(actor.mlp_extractor.policy_net), actor.action_net]
    elif type(actor) is sac.policies.Actor:
        layers, heads = _unstacked(actor.latent_pi), [actor.mu, actor.log_std]
    else:
        layers = _unstacked(actor.mu if type(actor) is td3.policies.Actor else actor.q_net)
    is_usual = layers and type(layers[0]) is nn.Linear and set(map(type, layers + heads)) <= _LAYERS
    return layers if is_usual and layers[0].weight.is_cpu else None


def _unstacked(module: nn.Module) -> list[Any]:
    return list(module) if type(module) is nn.Sequential else [module]


def runner(network: Any) -> Callable[[Batch, Context], networks.Output]:
    """Return a function that runs a policy's network: in NumPy if it can, and otherwise in torch.

    The function shares the weights' memory, so it follows training. It does not notice if layers are replaced.
    """
    if not (layers := plain_layers(network)):
        return partial(networks.run, network)
    actor = sb3_internals.actor_of(network)
    takes_states = type(network.observation_space) is Discrete
    functions = list(map(_in_numpy, layers))
    heads = (_in_numpy(actor.mu), _in_numpy(actor.log_std)) if type(actor) is sac.policies.Actor else None
    log_std = actor.log_std.data.numpy()[None] if hasattr(actor, "log_std") and not heads else None

    def run(observations: Batch, context: Context) -> networks.Output:
        # States are made unsigned, so that a negative one raises instead of counting from the end.
        inputs = np.ravel(observations).astype(np.uint32) if takes_states else np.asarray(observations, np.float32)
        means, log_stds = [], []
        for first in range(0, len(inputs), MOST_BATCH_ROWS):
            hidden = inputs[first : first + MOST_BATCH_ROWS]
            for function in functions:
                hidden = function(hidden)
            means.append(heads[0](hidden) if heads else hidden)
            if heads:
                log_stds.append(heads[1](hidden).clip(sac.policies.LOG_STD_MIN, sac.policies.LOG_STD_MAX))
        spread = np.concatenate(log_stds) if heads else log_std
        return networks.Output(
            np.concatenate(means, dtype=float), None if spread is None else np.exp(spread, dtype=float)
        )

    return run


def _in_numpy(layer: Any) -> Callable[[Array], Array]:
    """Return a layer as a NumPy function. A linear one takes inputs with one axis as the indices of one-hot codes."""
    if type(layer) is not nn.Linear:
        return np.tanh if type(layer) is nn.Tanh else partial(np.maximum, 0)
    weight = layer.weight.data.numpy().T
    bias = 0 if layer.bias is None else layer.bias.data.numpy()
    return lambda inputs: (weight[inputs] if inputs.ndim == 1 else inputs.dot(weight)) + bias
