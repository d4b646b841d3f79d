"""The silo's own log. What it says of records never leaves the silo."""

import logging

from fl_dpftrl.spelling import printable_record

# A child of Flower's logger, so that these lines reach the SuperNode's log.
log = logging.getLogger("flwr.dpftrl.silo")
log.addFilter(printable_record)

NOT_COVERED = "[not covered by ε]"
