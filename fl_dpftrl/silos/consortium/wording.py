"""What a privacy statement says of silos. The server prints it, and so does each silo."""

from fl_dpftrl.silos.folder.membership import Consortium

IN_EVERY_SILO = (
    "Every silo answers with fl_dpftrl.silos.answer, unchanged. A round uses at most 64 of a "
    "person's rows, unless the silo sets max_rows.",
    "No silo draws more people in a round than 16 times the cohort, or than a million if that "
    "is more.",
    "The model, the loss and the data set carry nothing from one row to the next. At a fixed shape "
    "and place in a call, the framework's kernels give a row the same result beside any other "
    "rows. Whether a row fails depends on that row alone, and not on free memory.",
    "No record crashes a silo's process or disables its GPU. The PyTorch adapter checks the "
    "range of embeddings' indices and of common losses' labels, and of no other index.",
)
IN_A_CONSORTIUM = (
    "Each silo runs only an app that it has read and approved. The ClientApp can read the silo's "
    "data and its key, and the coordinator supplies it.",
    "Each silo got the other silos' keys from those silos, and not from the coordinator alone.",
    "Each silo's folder is private, runs on one machine, and is never replaced by an older copy.",
    "How long a silo takes to answer, and whether it runs out of memory or disk, does not depend "
    "on one person's records. The server sees both.",
    "Which columns a silo's table has does not depend on one person's records, as it does after "
    "a pivot or get_dummies. The server can ask whether a column is there, and gets no noise.",
    "X25519, HKDF with SHA-256, and AES hold against everyone who keeps the messages.",
    *IN_EVERY_SILO,
)
NOT_COVERED_IN_A_CONSORTIUM = (
    "The people of a silo that sides with the server, and everyone if more do so than stated.",
    "Whether the model is good. The server, or any silo, can spoil or stop a run.",
)
SEEDED = (
    "A silo answered with a seed, which is for simulations only. Whoever knows or guesses that "
    "seed knows who was drawn there and can remove its noise, so ε does NOT hold against them."
)


def trust(consortium: Consortium) -> str:
    count, colluders = len(consortium.keys), consortium.colluders
    helpers = (
        f"{colluders:,} of the {count:,} silos" if colluders else f"none of the {count:,} silos"
    )
    return (
        f"The server is NOT trusted: ε holds even if it lies, together with {helpers}. Each silo "
        "adds a share of the noise and masks its reply, so the server sees only their noisy sum. "
        "Each silo works ε out for itself, and keeps its own budget."
    )
