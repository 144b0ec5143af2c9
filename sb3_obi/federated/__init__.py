"""Estimate from data that stay with their owners: clients take local steps, and only parameters are averaged."""
