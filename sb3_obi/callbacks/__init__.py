"""The hooks into SB3's training."""
