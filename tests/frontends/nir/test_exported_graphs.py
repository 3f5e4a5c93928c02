"""Files from other frameworks' exporters, each with that framework's own output."""

import numpy as np
import pytest

import nir_nav

DTS = {"snntorch": 1e-4, "sinabs": 1, "spikingjelly": 1e-4, "rockpool": 1e-3, "norse": 1e-3}
OPTIONS_BY_FILE = {
    "snntorch_leaky": {},
    "snntorch_leaky_zero": {"reset": "value"},
    "snntorch_leaky_undelayed": {"dialect_options": {"reset_delay": False}},
    "snntorch_synaptic": {},
    "snntorch_synaptic_zero": {"reset": "value"},
    "snntorch_rleaky": {},
    "snntorch_rsynaptic": {},
    "snntorch_conv": {},
    "sinabs_iaf": {},
    "sinabs_iaf_min_v_mem": {"dialect_options": {"min_v_mem": -1}},
    "sinabs_iaf_single_zero": {"reset": "value", "dialect_options": {"spike_fn": "SingleSpike"}},
    "sinabs_lif": {},
    "sinabs_conv": {"dialect_options": {"min_v_mem": -1}},
    "spikingjelly_if": {},
    "spikingjelly_lif": {},
    "spikingjelly_lif_no_decay_input": {},
    "spikingjelly_if_ties": {},
    "spikingjelly_lif_v_reset": {},
    "rockpool_lif": {},
    "rockpool_lif_multi_spike": {},
    "rockpool_lif_recurrent": {},
    "rockpool_exp_syn": {},
    "norse_lif": {},
    "norse_lif_box": {},
    "norse_iaf": {},
}


@pytest.mark.parametrize("name", OPTIONS_BY_FILE)
def test_an_exported_file_verifies_against_its_framework(name, data):
    path = data / "exported-graphs" / f"{name}.nir"
    arrays = np.load(path.with_suffix(".npz"))
    dialect = name.partition("_")[0]
    with pytest.raises(nir_nav.ModelError, match=f"give --dialect.*likeliest is {dialect}"):
        nir_nav.run(path, arrays["input"], dt=DTS[dialect])
    result = nir_nav.verify(
        path, arrays["input"], expected=arrays["expected"], dt=DTS[dialect], dialect=dialect,
        **OPTIONS_BY_FILE[name],
    )  # fmt: skip
    # Rockpool's exporter omits the recurrent weights.
    source_status = "failed" if name == "rockpool_lif_recurrent" else "passed"
    assert [link.status for link in result.links] == [source_status, *["passed"] * 3], (
        result.verdict
    )
