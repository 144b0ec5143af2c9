"""Tests of whether data bear out an assumption."""

SIGNIFICANT = 4.0
"""Standard errors. These tests run at every report, so they must seldom cry wolf."""
