"""Turn whatever a user passes as a policy, such as a bare model or a Q-table, into a ``Policy``.

Each function's ``argument`` is the name by which its errors call the thing that was passed.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_obi.common import spaces
from sb3_obi.common.arrays import Array, numeric
from sb3_obi.common.spaces import Space
from sb3_obi.policies import stand_ins
from sb3_obi.policies.advice import Column
from sb3_obi.policies.base import Context, Policy
from sb3_obi.policies.epsilon_greedy import EpsilonGreedy
from sb3_obi.policies.functions import FunctionPolicy, looked_up
from sb3_obi.policies.sb3.loading import AnyPath
from sb3_obi.policies.sb3.model import ModelPolicy
from sb3_obi.policies.sb3.network_features import NetworkFeatures
from sb3_obi.policies.sb3.zoo import ZooRun
from sb3_obi.policies.tabular import ActionTable, TabularPolicy
from sb3_obi.policies.vocabulary import NUMBERS, Vocabulary


class Predictor(Protocol):
    def predict(self, observations: Any, /) -> Any: ...


PolicyLike = Policy | BaseAlgorithm | AnyPath | ArrayLike | torch.Tensor | Callable[[Any], Any] | Predictor | Column
"""What may be passed as a policy: a Policy; an SB3 model or its path, run deterministically; a Q-table, run greedily;
an action for each state; a function or a fitted classifier; or a column of a log."""
Targets = PolicyLike | Mapping[str, PolicyLike]

OWN_POLICIES = ("current", "greedy")


def named(target: Targets) -> dict[str, PolicyLike]:
    """Return the targets by name. A single target is named after its path or column, or else "target"."""
    if isinstance(target, list | tuple) and any(isinstance(item, str | Policy | BaseAlgorithm) for item in target):
        raise TypeError("give several targets as a dict of policies by name, not as a list")
    if not isinstance(target, Mapping):
        name = target.name if isinstance(target, Column) else target
        return {os.fspath(name) if isinstance(name, str | os.PathLike) else "target": target}
    if not target:
        raise ValueError("target must name at least one policy")
    for name in target:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(
                f"the names in target must be printable text, got {name!r}; for a policy by state, use a pandas Series"
            )
    return dict(target)


def as_policy(argument: str, given: PolicyLike, env_statistics: VecNormalize | None = None) -> Policy:
    """Return ``given`` as a Policy.

    :param env_statistics: The VecNormalize to use for a bare model that needs one and has none
    """
    if isinstance(given, Policy):
        return given
    if isinstance(given, str) and given in stand_ins.BY_NAME:
        return stand_ins.BY_NAME[given]()
    if isinstance(given, str) and given in OWN_POLICIES:
        raise ValueError(f"{argument}={given!r} means the model in training, so only the callback takes it")
    if isinstance(given, str) and not os.path.exists(given) and not os.path.exists(f"{given}.zip"):
        raise ValueError(f"{argument} {given!r} is no saved model; the callback also takes 'current' and 'greedy'")
    if isinstance(given, BaseAlgorithm | str | os.PathLike):
        return ModelPolicy(given, deterministic=True, fallback=env_statistics)
    if isinstance(given, Column):
        raise ValueError(f"{argument} is a Column, which only evaluate and evaluate_policies take, with a table")
    if hasattr(given, "reindex"):
        return _by_label(argument, given, NUMBERS)
    if isinstance(given, np.ndarray | torch.Tensor | list):
        is_flat = numeric(argument, given).ndim == 1
        return ActionTable(given) if is_flat else greedy(argument, given)
    if callable(function := getattr(given, "predict", given)):
        return FunctionPolicy(function)
    raise TypeError(
        f"{argument} must be a Policy, an SB3 model or its path, a Q-table, an array of actions, a function or a "
        f"classifier, got {type(given).__name__}"
    )


def for_log(argument: str, given: PolicyLike, vocabulary: Vocabulary) -> Policy:
    """Return ``given`` as a Policy for a table. ``vocabulary`` has the names of its columns and actions."""
    if hasattr(given, "reindex"):
        return _by_label(argument, given, vocabulary)
    policy = as_policy(argument, given)
    if isinstance(policy, FunctionPolicy):
        return FunctionPolicy(policy.function, vocabulary)
    if isinstance(policy, TabularPolicy) and policy.frame is not None:
        return looked_up(policy.frame, vocabulary)
    if not isinstance(policy, stand_ins.StandIn):
        vocabulary.check_numbered(f"{argument}, as {type(given).__name__},")
    return policy


def _by_label(argument: str, table: Any, vocabulary: Vocabulary) -> Policy:
    """Return the policy of a pandas Series of actions, or of a DataFrame of Q-values. Blank Q-values are skipped."""
    if table.ndim == 2:
        table = table.dropna(how="all")
        greedy(argument, table.fillna(0).to_numpy())
        table = table.idxmax(axis=1)
    return looked_up(table, vocabulary)


def greedy(argument: str, table: Array | torch.Tensor | list[list[float]]) -> EpsilonGreedy:
    """Return the greedy policy of a Q-table, or raise if the table could also be that of a stochastic policy."""
    policy = EpsilonGreedy(table, 0.0)
    rows = policy.q_table[policy.q_table.any(axis=1)]
    # The tolerance admits probabilities that were rounded to two decimals.
    if (rows >= 0).all() and np.allclose(rows.sum(axis=1), 1, atol=0.011) and (rows.max(axis=1) < 0.999).any():
        raise ValueError(
            f"{argument} is a table whose rows sum to 1, so it could hold probabilities or Q-values; "
            "pass TabularPolicy(table) to sample from it, or EpsilonGreedy(table, 0) to take its best actions"
        )
    return policy


def underlying(policy: Policy) -> Policy:
    """Return the table or model that an EpsilonGreedy is built on, or any other policy as it is."""
    return policy.source if isinstance(policy, EpsilonGreedy) else policy


def zoo_run(policies: Iterable[Policy]) -> ZooRun | None:
    """Return the RL Zoo run whose wrappers and arguments an env id should get, if any of these models has some."""
    runs = [source.zoo_run for source in map(underlying, policies) if isinstance(source, ModelPolicy)]
    shaped = next((run for run in runs if run and (run.env_settings or run.packages)), None)
    if shaped and any((run.env_settings if run else {}) != shaped.env_settings for run in runs):
        raise ValueError(
            f"the env of the Zoo run in {shaped.folder} is not that of every model, so an id does not say which is "
            "meant; pass an env in its place"
        )
    return shaped


def bound(argument: str, given: PolicyLike, observation_space: Space, action_space: Space) -> Policy:
    """Return the policy as it acts in these spaces. It is tried at once, so that a mismatch shows early."""
    policy = as_policy(argument.split()[0], given)
    try:
        policy = policy.bind(observation_space, action_space)
    except ValueError as error:
        raise ValueError(f"{argument} does not fit the spaces: {error}") from error
    observations = spaces.unpack(observation_space, spaces.examples(observation_space, 2))
    context = Context(env_indices=np.arange(2), episode_starts=np.ones(2, bool))
    shape = np.shape(policy.log_prob(observations, spaces.examples(action_space, 2), context))
    if shape != (2,):
        raise ValueError(f"{argument}: log_prob must return one number per observation, got shape {shape} for 2")
    return policy


def with_network_features(keywords: dict[str, Any], policy: Policy) -> dict[str, Any]:
    """Return the keywords with ``features="network"`` replaced by a frozen copy of the policy's own network."""
    if not (isinstance(keywords.get("features"), str) and keywords["features"] == "network"):
        return keywords
    source = underlying(policy)
    if not isinstance(source, ModelPolicy):
        raise ValueError("features='network' needs an SB3 model as the first target")
    return keywords | {"features": NetworkFeatures(source)}
