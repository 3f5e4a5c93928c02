"""`demo`: from a Norse model to the verification report, on a simulated walk."""

from pathlib import Path

from nir_nav.api.conversion import convert
from nir_nav.api.running import run
from nir_nav.api.verification import verify
from nir_nav.files import PathLike, create_directory
from nir_nav.navigation.io.simulator import simulate_walker
from nir_nav.navigation.io.table import write_recording
from nir_nav.verification.results import Verification

MODEL_NAME = "lif-walk"
WALK_DURATION_S = 80.0


def demo(out: PathLike = "nirnav-demo", *, progress: bool = False) -> Verification:
    """Write the graph, a simulated walk, its track and the report into the directory `out`."""
    output_directory = create_directory(Path(out))
    graph_path = output_directory / f"{MODEL_NAME}.nir"
    walk_path = output_directory / "simulated-walk.csv"
    write_recording(simulate_walker(WALK_DURATION_S), walk_path)
    convert(MODEL_NAME, graph_path)
    run(graph_path, walk_path, output_directory / "simulated-track.csv")
    return verify(
        MODEL_NAME,
        walk_path,
        deployed=graph_path,
        report=output_directory / "report.html",
        json=output_directory / "report.json",
        progress=progress,
    )
