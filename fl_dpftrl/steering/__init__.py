"""How a run watches and steers itself. It sees public facts and noised sums, so it costs no ε."""
