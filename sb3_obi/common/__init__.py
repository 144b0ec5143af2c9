"""Helpers that every layer shares: input checks, spaces as arrays, deep copies and SB3's private details."""
