"""A target that has learnt from the data that judge it favours the episodes that were lucky."""

from sb3_obi.core.guards import HOLD_OUT, SELECTION, Fit, Pad
from sb3_obi.estimators.scores.distance import FAR


def selection_pad(shift: float) -> Pad:
    """All that the ratios add to the value of the episodes as they were played may be luck."""
    return Pad(shift, -shift, SELECTION)


def fitted_to_the_data(fit: Fit, shift: float) -> Fit:
    """Far from the behaviour, such a policy may even be worse than it."""
    if fit.diagnostics["mismatch"] > FAR:
        return fit.refusing(HOLD_OUT)
    return fit.guarded(selection_pad(shift))
