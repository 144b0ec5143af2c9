"""Roll a target out in an ensemble of dynamics models, learned from the stored steps."""
