"""Run SB3's default MLPs in NumPy. Torch's overhead is most of the cost of a few rows, and its ``tanh`` of many."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3 import sac, td3
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array

_LAYERS = (torch.nn.Linear, torch.nn.ReLU, torch.nn.Tanh)
_CACHED_ROWS = 1024


def plain_layers(network: Any) -> list[Any] | None:
    """From observations to Q-values, logits, mean actions, or for SAC the input of its two heads.

    None if anything on the way has been customised.
    """
    outer: list[Any]
    actor: Any
    if type(network) is DQNPolicy and type(q_net := network.q_net) is QNetwork:
        outer = [q_net]
        extractor = q_net.features_extractor
        stack = q_net.q_net
        last = []
    elif (
        type(network) is ActorCriticPolicy
        and type(network.mlp_extractor) is MlpExtractor
        and type(network.action_dist) in (CategoricalDistribution, DiagGaussianDistribution)
    ):
        outer = [network, network.mlp_extractor]
        extractor = network.pi_features_extractor
        stack = network.mlp_extractor.policy_net
        last = [network.action_net]
    elif type(network) is td3.policies.TD3Policy and type(actor := network.actor) is td3.policies.Actor:
        outer, extractor, stack, last = [actor], actor.features_extractor, actor.mu, []
    elif type(network) is sac.policies.SACPolicy and _has_plain_heads(actor := network.actor):
        outer, extractor, stack, last = [actor, actor.mu, actor.log_std], actor.features_extractor, actor.latent_pi, []
    else:
        return None
    space = network.observation_space
    flat = type(space) is Discrete or (type(space) is Box and len(space.shape) == 1)
    if not (flat and type(extractor) is FlattenExtractor and type(stack) is torch.nn.Sequential):
        return None
    layers = [*stack, *last]
    if type(extractor.flatten) is not torch.nn.Flatten or any(
        map(sb3_internals.is_altered, [*outer, extractor, stack, *layers])
    ):
        return None
    usual = layers and type(layers[0]) is torch.nn.Linear and all(type(layer) in _LAYERS for layer in layers)
    return layers if usual and layers[0].weight.is_cpu else None


def _has_plain_heads(actor: Any) -> bool:
    """With gSDE, ``log_std`` is no layer."""
    return type(actor) is sac.policies.Actor and {type(actor.mu), type(actor.log_std)} == {torch.nn.Linear}


class PlainMlp:
    """It shares the layers' memory, so it follows their training, but no change of the layers themselves."""

    def __init__(self, layers: list[Any], space: Any = None) -> None:
        self.takes_states = type(space) is Discrete
        self.layers = [(type(layer), *_weights(layer)) for layer in layers]

    def __call__(self, observations: Array) -> Array:
        # Unsigned, so that a negative state raises instead of counting from the end.
        inputs = np.ravel(observations).astype(np.uint32) if self.takes_states else np.asarray(observations, np.float32)
        parts = [self._run(inputs[first : first + _CACHED_ROWS]) for first in range(0, len(inputs), _CACHED_ROWS)]
        return np.concatenate(parts, dtype=np.float64)

    def _run(self, hidden: Array) -> Array:
        for kind, weight, bias in self.layers:
            if kind is torch.nn.Linear:
                # A one-hot code picks out a row.
                hidden = weight[hidden] if hidden.ndim == 1 else hidden.dot(weight)
                if bias is not None:
                    hidden += bias
            elif kind is torch.nn.ReLU:
                np.maximum(hidden, 0, out=hidden)
            else:
                np.tanh(hidden, out=hidden)
        return hidden


def _weights(layer: Any) -> tuple[Any, Any]:
    if type(layer) is not torch.nn.Linear:
        return None, None
    bias = layer.bias
    return layer.weight.data.numpy().T, None if bias is None else bias.data.numpy()
