"""What runs in a silo's ClientApp.

To review the guarantee, read `answering` and `records`, then `choosing` and `computing`. For a
server that is not trusted, go on with `consortium.member`.
"""

from fl_dpftrl.silos.answering import answer, statistics

__all__ = ["answer", "statistics"]
