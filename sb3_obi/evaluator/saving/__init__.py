"""Evaluators and callbacks as files. Nothing is unpickled."""
