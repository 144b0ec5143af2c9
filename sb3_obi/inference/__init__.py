"""Turn an ensemble into an interval. No RL here."""
