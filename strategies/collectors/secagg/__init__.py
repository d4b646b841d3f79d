"""DP-FTRL through Flower's SecAgg+: the clients clip, and the server sees only their sum."""
