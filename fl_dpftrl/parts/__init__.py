"""What a unit contributes beside its update. The server and the silos share this."""
