"""Policy values with confidence intervals for Stable-Baselines3."""

from sb3_obi import envs  # noqa: F401  (registers the environments)
from sb3_obi.callback import PolicyEvaluationCallback
from sb3_obi.evaluation.estimate import Estimate
from sb3_obi.evaluation.transitions import Transitions
from sb3_obi.evaluator import Evaluator
from sb3_obi.exact import exact_value, optimal_q_table, q_learning
from sb3_obi.lsa.step_sizes import Constant, Polynomial
from sb3_obi.policies.base import Policy
from sb3_obi.policies.epsilon_greedy import EpsilonGreedy
from sb3_obi.policies.model import ModelPolicy
from sb3_obi.policies.network_features import NetworkFeatures
from sb3_obi.policies.tabular import TabularPolicy
from sb3_obi.rollouts import evaluate
from sb3_obi.solver import LinearSolver

__all__ = [
    "Constant",
    "EpsilonGreedy",
    "Estimate",
    "Evaluator",
    "LinearSolver",
    "ModelPolicy",
    "NetworkFeatures",
    "Policy",
    "PolicyEvaluationCallback",
    "Polynomial",
    "TabularPolicy",
    "Transitions",
    "evaluate",
    "exact_value",
    "optimal_q_table",
    "q_learning",
]
