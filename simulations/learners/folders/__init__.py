"""A Flower app's folder as the learner: its ServerApp says what its ClientApp is sent."""
