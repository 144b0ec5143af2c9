"""The ``Policy`` interface, and policies made from tables, functions and Stable-Baselines3 models."""
