"""Use a model's own network to turn observations into features."""

import copy
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import preprocess_obs

from sb3_obi.common import sb3_internals
from sb3_obi.common.arrays import Array
from sb3_obi.common.spaces import Batch, take
from sb3_obi.policies.sb3 import networks
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.policies.sb3.model import ModelPolicy


class NetworkFeatures:
    """Features from the last hidden layer of a model's critic, Q-network or actor. Pass it as ``features``.

    The layers are copied, so further training does not change the features.
    """

    def __init__(self, model: BaseAlgorithm | AnyPath | ModelPolicy) -> None:
        policy = model if isinstance(model, ModelPolicy) else ModelPolicy(model)
        network = policy.model.policy
        self.normalizer = policy.normalizer()
        self.space = network.observation_space
        self.normalize_images = network.normalize_images
        self.layers = copy.deepcopy(torch.nn.Sequential(*_hidden_layers(network))).cpu().eval()

    def __call__(self, observations: Batch) -> Array:
        outputs, normalized = [], self.normalizer(observations)
        with networks.evaluating(self.layers):
            for rows in networks.passes(normalized, self.space):
                inputs = networks.to_tensors(take(normalized, rows), self.space, "cpu")
                outputs.append(self.layers(preprocess_obs(inputs, self.space, self.normalize_images)).numpy())
        return np.concatenate(outputs)


def _hidden_layers(network: Any) -> list[torch.nn.Module]:
    if networks.is_recurrent(network):
        return [network.vf_features_extractor]
    if hasattr(network, "mlp_extractor"):
        return [network.vf_features_extractor, network.mlp_extractor.value_net]
    head = sb3_internals.actor_of(network)
    if hasattr(head, "latent_pi"):
        return [head.features_extractor, head.latent_pi]
    # TD3's actor ends in a linear layer and tanh, and a Q-network in a linear layer alone.
    return [head.features_extractor, head.mu[:-2] if hasattr(head, "mu") else networks.q_network(head)[:-1]]
