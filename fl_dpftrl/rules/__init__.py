"""The rules on who takes part in a round, each with the ε that follows from it."""
