"""Episode scores: importance sampling, which assumes only that the behaviour's probabilities are right.

The method is TD with one feature for each age of an episode, and its linear system is bidiagonal:

- ``products`` multiplies the importance ratios along each episode.
- ``life_table`` sums the TD observations by age, for the data and for each bootstrap replicate.
- ``by_age`` solves the system, and ``solution`` adds the control variate that ``baseline`` fits.
- ``guards`` widens the interval for what the data lack.
- ``stream`` does all this for a fixed target, and ``recent`` for one that changes.
"""
