"""The wording that the notes and errors about a recording's faults share."""

from collections.abc import Sequence
from dataclasses import replace

from nir_nav.navigation.io.recording import Recording

MAX_NOTE_COUNT = 5  # of one kind
ESTIMATE_ADVICE = "pass --orientation estimate to ignore the log's orientation"


def format_span(recording: Recording, span: slice) -> str:
    t = recording.t[span]
    return f"from t = {t[0]:.1f} s to {t[-1]:.1f} s"


def append_notes(recording: Recording, notes: Sequence[str], kind: str = "notes") -> Recording:
    """Append the first of `notes`, and a count of all. kind: what they report, as a plural."""
    if not notes:
        return recording
    listed = list(notes[:MAX_NOTE_COUNT])
    if len(notes) > MAX_NOTE_COUNT:
        listed.append(f"There are {len(notes)} {kind} in all; the first {len(listed)} are listed.")
    return replace(recording, notes=(*recording.notes, *listed))
