"""Copies of envs, in which policies can play without disturbing the original, here or in another process."""
