"""Estimate a target's value by simulating it in an ensemble of dynamics models, learned from the stored steps."""
