"""The threshold that all tests of an assumption share."""

SIGNIFICANT = 4.0
"""The standard errors at which a test rejects. The tests run at every report, so false alarms must be very rare."""
