"""The four links of `verify`, each as its checks and the figure that the verdict states."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nir_nav.ir.program import Program
from nir_nav.ir.quantized import is_quantized
from nir_nav.model import Model
from nir_nav.settings import Settings
from nir_nav.verification.comparison import Comparison, Tolerance
from nir_nav.verification.expected import ExpectedOutputs, compare_expected_outputs
from nir_nav.verification.parameters import find_parameter_differences
from nir_nav.verification.quantization import QuantizationResult, summarize_quantization
from nir_nav.verification.reference import DEFECT_REMEDY, get_source_remedy
from nir_nav.verification.results import Check, Link, LinkName
from nir_nav.verification.rounding import find_rounding_faults
from nir_nav.verification.silicon import SiliconComparison, summarize_silicon
from nir_nav.verification.source import SourceComparison

SILICON_REMEDY = (
    "Remedy: convert again with --calibrate on input without outliers, or fine-tune an older "
    "checkpoint with `train --from`"
)


@dataclass(frozen=True)
class CheckedLink:
    link: Link
    checks: list[Check]
    is_exact: bool


def judge_source(
    model: Model,
    source: SourceComparison,
    expected: ExpectedOutputs | None,
    tolerance: Tolerance,
) -> CheckedLink:
    """Without a module, `source` compares the graph stepped in Norse, which checks the passes."""
    comparison = source.comparison
    program = model.float_program
    subject = "the module" if model.load_source else "the graph stepped in Norse"
    checks = comparison.run_checks("source", tolerance, get_source_remedy(model))
    ties = f", with {source.tie_count:,} ties at a threshold" if source.tie_count else ""
    figures = [
        f"{comparison.summarize_differences()} between {subject} and the float program{ties}"
    ]
    if model.load_source:
        failure = _describe_stage_difference(model.load_source().stages, model.stages, "its graph")
        checks.append(Check("source", "stages", failure))
    is_exact = not comparison.has_differences
    if expected:
        outputs = comparison.deployed.outputs
        check, difference_count = compare_expected_outputs(expected, outputs, program, tolerance)
        checks.append(check)
        value_count = sum(array.size for array in expected.arrays)
        figures.insert(0, f"{difference_count:,} of {value_count:,} expected outputs differ")
        is_exact &= not difference_count
    is_checked = bool(model.load_source or expected)
    if not is_checked:
        figures.insert(0, "there is no module, and no --expected output of one")
    return _create_link(
        "source", checks, "; ".join(figures), is_exact=is_exact, is_checked=is_checked
    )


def judge_quantization(
    float_program: Program, program: Program, result: QuantizationResult | None
) -> CheckedLink:
    if not (is_quantized(program) and result):
        return _create_link("quantization", [], "--precision float has none", is_checked=False)
    faults = "; ".join(find_rounding_faults(float_program, program))
    overflows = "; ".join(str(overflow) for overflow in result.runs.overflows if overflow.is_fatal)
    failures = {
        "parameters": faults and f"{faults}. {DEFECT_REMEDY}",
        "overflow": overflows
        and f"{overflows}. Cause: range. Remedy: convert again with --calibrate on this input",
        "population errors": result.population_failure,
        "end-to-end loss": result.output_failure,
    }
    checks = [Check("quantization", name, failure or None) for name, failure in failures.items()]
    return _create_link("quantization", checks, summarize_quantization(result.cost))


def judge_execution(
    comparison: Comparison,
    models: Sequence[Model],
    programs: Sequence[Program],
    backend: str,
    tolerance: Tolerance,
) -> CheckedLink:
    """models, programs: the reference's, and then the deployed one's if that is another."""
    checks = comparison.run_checks("execution", tolerance)
    if len(models) > 1:
        differences = "; ".join(find_parameter_differences(*programs))
        stages = _describe_stage_difference(models[0].stages, models[1].stages, models[1].name)
        checks.append(Check("execution", "parameters", differences or None))
        checks.append(Check("execution", "stages", stages))
    summary = f"{comparison.summarize_differences()} between PyTorch and {backend}"
    return _create_link("execution", checks, summary, is_exact=not comparison.has_differences)


def judge_silicon(
    silicon: SiliconComparison | None, tolerance: Tolerance, *, is_decisive: bool
) -> CheckedLink:
    """is_decisive: the back end is the chip, so a difference fails the verification."""
    if silicon is None:
        return _create_link("silicon", [], "--precision float has none", is_checked=False)
    summary = summarize_silicon(silicon)
    failure = None
    if silicon.comparison and silicon.result.different_spikes:
        differences = silicon.comparison.describe_differences(replace(tolerance, output=math.inf))
        names = ", ".join(map(repr, silicon.result.rounded_populations))
        for difference in list(differences.values())[:1]:
            failure = (
                f"{difference}. Cause: the chip rounds products into {names}. {SILICON_REMEDY}"
            )
    if failure and not is_decisive:
        return CheckedLink(Link("silicon", "warning", f"{summary}; {failure}"), [], is_exact=True)
    is_exact = not (is_decisive and silicon.result.different_spikes)
    return _create_link(
        "silicon", [Check("silicon", "spikes", failure)], summary, is_exact=is_exact
    )


def _create_link(
    name: LinkName,
    checks: list[Check],
    summary: str,
    *,
    is_exact: bool = True,
    is_checked: bool = True,
) -> CheckedLink:
    if any(check.failure for check in checks):
        return CheckedLink(Link(name, "failed", summary), checks, is_exact)
    return CheckedLink(
        Link(name, "passed" if is_checked else "not checked", summary), checks, is_exact
    )


def _describe_stage_difference(
    expected: Settings | None, actual: Settings | None, subject: str
) -> str | None:
    names = [
        name
        for name in dict(expected or ()) | dict(actual or ())
        if getattr(expected, name, None) != getattr(actual, name, None)
    ]
    if not names:
        return None
    return (
        f"the stages around the network differ between the model and {subject}: "
        f"{', '.join(names)}; convert the model again"
    )
