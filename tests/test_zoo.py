"""The pretrained models: their files agree, they verify, and they reach the published scores."""

import numpy as np
import pytest

import nir_nav
from nir_nav import SyntheticGps, resources
from nir_nav.api.models import get_navigator, load_model
from nir_nav.navigation.training.recipe import Recipe
from nir_nav.training.checkpoint import Checkpoint

CHIP_MODELS = ["lif-walk", "l2mu-imu", "l2mu-rover"]
SPIKING_MODELS = [*CHIP_MODELS, "spike-imu"]
MAX_SILICON_DIFFERENCE = 0.005  # m/s, and m for the rover's refinement
REAL_WALK = "walks/loops/oxiod-large-scale-floor1-1.csv.gz"


def select_recording(model, walk):
    return nir_nav.simulate_rover(60.0, rate=4) if model == "l2mu-rover" else walk.part(slice(600))


@pytest.mark.parametrize("model", [*SPIKING_MODELS, "ronin-tcn"])
def test_the_checkpoint_matches_the_recipe_in_its_directory(model):
    model_directory = resources.list_pretrained_models()[model]
    recipe = Recipe.read_file(model_directory / "recipe.toml")
    checkpoint = Checkpoint.read(model_directory / "weights.safetensors", Recipe)
    unfitted_settings = {"fusion": recipe.fusion, "correction": recipe.correction}
    assert checkpoint.recipe.model_copy(update=unfitted_settings) == recipe
    assert (model_directory / "card.md").read_text().startswith(f"# {model}")


@pytest.mark.parametrize("model", SPIKING_MODELS)
def test_the_shipped_graph_verifies_against_the_weights_on_lava(model, walk):
    model_directory = resources.list_pretrained_models()[model]
    result = nir_nav.verify(
        model_directory / "weights.safetensors",
        select_recording(model, walk),
        deployed=model_directory / "model.nir",
    )
    assert result.failures == []
    assert {population.placement for population in result.populations} == {
        "host" if model == "spike-imu" else "chip"
    }
    assert load_model(model).deployable.metadata == nir_nav.convert(model).metadata


@pytest.mark.parametrize("model", SPIKING_MODELS)
def test_the_model_verifies_on_lava_without_speed_patches(model, walk, monkeypatch):
    monkeypatch.setenv("NIRNAV_LAVA_STOCK", "1")
    recording = walk.part(slice(500, 600))  # the walk starts at rest, where no neuron fires
    if model == "l2mu-rover":
        recording = nir_nav.simulate_rover(10.0, rate=4)
    result = nir_nav.verify(model, recording, backend="lava-sim")
    assert (result.failures, result.different_spikes) == ([], 0)


def assert_exact_on_silicon(model, recording):
    result = nir_nav.verify(model, recording, backend="native")
    assert result.failures == []
    assert any(population.firing_rate > 0.05 for population in result.populations)
    silicon = result.silicon
    assert silicon.different_spikes == 0
    assert silicon.largest_output_difference <= silicon.output_bound
    front_end = get_navigator(load_model(model)).front_end
    output_unit = front_end.output_units.max() if model == "l2mu-rover" else 1
    assert silicon.output_bound * output_unit <= MAX_SILICON_DIFFERENCE


@pytest.mark.parametrize("model", CHIP_MODELS)
def test_the_chips_rounding_changes_no_spike(model, walk):
    assert_exact_on_silicon(model, select_recording(model, walk))
    assert nir_nav.inspect(model).broken_rules == []


@pytest.mark.parametrize("model", CHIP_MODELS)
def test_the_chips_rounding_changes_no_spike_over_a_whole_real_recording(model, data):
    is_rover = model == "l2mu-rover"
    assert_exact_on_silicon(
        model, min((data / "nclt/test").iterdir()) if is_rover else data / REAL_WALK
    )


@pytest.mark.filterwarnings("error::nir_nav.errors.OverflowWarning")
@pytest.mark.parametrize("model", ["lif-walk", "l2mu-imu"])
def test_no_register_overflows_on_a_run_with_the_phone_in_a_hand(model, data):
    track = nir_nav.run(model, data / "walks/val/tyrex-s1-iphone4s-nodist-runninghand.csv.gz")
    assert np.abs(track.velocity).max() > 1


@pytest.mark.parametrize(("model", "megabytes"), [("l2mu-imu", 0.05), ("l2mu-rover", 0.12)])
def test_the_l2mu_models_are_small_and_violate_no_rule(model, megabytes, walk):
    assert (
        nir_nav.evaluate(model, select_recording(model, walk)).workload.footprint <= megabytes * 1e6
    )
    assert nir_nav.inspect(model).broken_rules == []


def test_the_tcn_runs_on_torch_by_default_and_is_plotted(walk, tmp_path):
    result = nir_nav.evaluate("ronin-tcn", walk, report=tmp_path / "eval.html")
    assert (result.backend, result.precision) == ("torch", "float")
    assert result.mean.error_1s < 0.3
    assert (tmp_path / "eval.html").read_text().count("data:image/png") == 2
    nir_nav.run("ronin-tcn", walk, plot=tmp_path / "track.png")
    assert (tmp_path / "track.png").read_bytes().startswith(b"\x89PNG")


def test_fusing_synthetic_gps_halves_the_error_of_a_zero_order_hold():
    result = nir_nav.evaluate(
        "l2mu-imu", nir_nav.simulate_walker(90.0), gps=SyntheticGps(outages=1)
    )
    assert result.mean.position_mean < 0.5 * result.held_gps.position_mean


def test_lif_walk_meets_its_error_bounds_on_real_walks(data):
    assert nir_nav.evaluate("lif-walk", data / "walks/test").mean.error_1s <= 0.33
    assert nir_nav.evaluate("lif-walk", data / "walks/loops").mean.ate <= 4.5


def test_lif_walk_verifies_over_a_whole_real_walk(data):
    result = nir_nav.verify("lif-walk", data / REAL_WALK)
    assert (result.failures, result.different_spikes) == ([], 0)
    assert np.all([population.firing_rate > 0.05 for population in result.populations])
