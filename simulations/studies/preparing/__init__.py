"""How each contender's strategy is built, from a study, an ε and its hyperparameters."""
