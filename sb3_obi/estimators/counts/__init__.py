"""The Markov model that counts describe, for finite spaces."""
