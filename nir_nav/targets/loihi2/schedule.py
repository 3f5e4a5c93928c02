"""Mapping model time to Lava's, in which every connection takes at least one step."""

from nir_nav.ir.program import INPUT, Program, Projection
from nir_nav.ir.topology import label_components


class Schedule:
    """Each population computes model step t at Lava step t + latencies[name].

    A cycle with more projections than delays cannot be pipelined. Its undelayed projections are
    `same_step_projections`, which the host must compute within the step.
    """

    def __init__(self, program: Program) -> None:
        projections = [p for p in program.projections if p.source != INPUT]
        edges = ((projection.source, projection.target) for projection in projections)
        components = label_components(program.populations_by_name, edges)
        cycles: dict[int, list[Projection]] = {}
        for projection in projections:
            if components[projection.source] == components[projection.target]:
                cycles.setdefault(components[projection.source], []).append(projection)
        self.same_step_projections: set[Projection] = set()
        for cycle in cycles.values():
            if self._relax_latencies(cycle, {projection.source: 1 for projection in cycle}) is None:
                self.same_step_projections |= {p for p in cycle if not p.delay}
        latencies = self._relax_latencies(
            projections, dict.fromkeys(program.populations_by_name, 1)
        )
        assert latencies is not None
        self.latencies = latencies | {INPUT: 0}

    def get_lava_delay(self, projection: Projection) -> int:
        """Return the Lava steps between the source's output and the target's input."""
        latencies = self.latencies
        return latencies[projection.target] - latencies[projection.source] + projection.delay

    def _relax_latencies(
        self, projections: list[Projection], latencies: dict[str, int]
    ) -> dict[str, int] | None:
        """Return the least latencies that give each connection a step (Bellman-Ford), or None."""
        for _ in range(len(latencies) + 1):
            has_converged = True
            for projection in projections:
                min_delay = 0 if projection in self.same_step_projections else 1
                min_latency = latencies[projection.source] + min_delay - projection.delay
                if min_latency > latencies[projection.target]:
                    latencies[projection.target] = min_latency
                    has_converged = False
            if has_converged:
                return latencies
        return None
