"""The server of a consortium. It sees only noisy sums, and holds no secret."""
