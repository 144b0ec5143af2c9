"""Make ``Transitions`` from SB3's training steps and from rollouts."""
