"""How noisy totals become estimates. None of this is trusted: it sees only what is released."""
