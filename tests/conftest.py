import pytest

from sb3_obi import Estimate


@pytest.fixture(autouse=True)
def coverage_needs_a_bounded_interval(monkeypatch):
    """``truth in estimate`` is true of any unbounded interval, so a test that asks it of no other shows nothing."""
    contains, were_bounded = Estimate.__contains__, set()

    def noting(estimate, value):
        were_bounded.add(estimate.bounded)
        return contains(estimate, value)

    monkeypatch.setattr(Estimate, "__contains__", noting)
    yield
    assert were_bounded != {False}, "Every interval whose coverage this test checked was unbounded."
