"""The examples, run as a user runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "examples"


def test_a_briefly_trained_digit_classifier_keeps_its_accuracy_on_lava(tmp_path):
    command = [sys.executable, EXAMPLE_DIRECTORY / "digits.py", tmp_path, "--epoch-count", "5"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    accuracies = {side: scores["accuracy"] for side, scores in report["scores"].items()}
    norse_accuracy = float(re.search(r"Test accuracy in Norse: ([\d.]+)%", result.stdout)[1]) / 100
    assert report["samples"] == 450
    assert accuracies["lava-sim"] == accuracies["integer"] > 0.6
    # Norse computes in float32, and the float program in float64.
    assert abs(accuracies["float"] - norse_accuracy) < 0.005
    assert abs(accuracies["float"] - accuracies["lava-sim"]) < 0.03
