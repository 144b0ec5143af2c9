"""Evaluators with many kinds of settings, each with data."""

from sb3_obi import Polynomial
from tests.helpers import Coin, drift_data, drift_evaluator, lake_data, lake_evaluator

SETUPS = {
    "finite": (lake_evaluator, {}),
    "finite, scalar": (lake_evaluator, {"step_size": Polynomial(), "method": "gtd2"}),
    "finite, gamma=1": (lake_evaluator, {"gamma": 1, "horizon": 100}),
    "box": (drift_evaluator, {"target": Coin(0.55)}),
    "box, fixed point": (drift_evaluator, {"estimand": "fixed_point"}),
    "box, scalar": (drift_evaluator, {"step_size": Polynomial(0.01)}),
}


def setup(name):
    make, settings = SETUPS[name]
    return lambda **more: make(**settings | more), lake_data(20_000) if make is lake_evaluator else drift_data(
        500, 0.5, 0
    )
