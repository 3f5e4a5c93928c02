"""The largest graphs that nirnav accepts. Each limit is checked before memory is allocated."""

from nir_nav.errors import ModelError

MAX_NESTING = 16  # graphs within graphs
MAX_NODES = 2_000
MAX_EDGES = 20_000
MAX_NEURONS = 1 << 20  # in all populations together, and the width of any one node
MAX_WEIGHTS = 1 << 26  # stored in a file, or produced by folding linear nodes
MAX_DELAY = 4_096  # steps


def check_limit(subject: str, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise ModelError(
            f"{subject} needs {amount:,} {unit} but nirnav takes at most {limit:,}; "
            f"make the network smaller"
        )
