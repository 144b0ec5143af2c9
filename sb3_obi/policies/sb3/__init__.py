"""SB3's models as policies."""
