"""The stream of steps: its episodes, how they end, and the latest steps that are stored."""
