"""The parts of the one-call jobs that apply only to logs."""
