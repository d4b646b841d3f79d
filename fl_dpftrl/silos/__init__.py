"""What runs in a silo's ClientApp.

To review the guarantee, read `answering`, then `choosing`, `slots`, `summing` with `parts`, and
`protocol`.
"""

from fl_dpftrl.silos.answering import answer

__all__ = ["answer"]
