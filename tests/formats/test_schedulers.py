import pytest

from weightsmith.formats.schedulers import SCHEDULER, markers_in, scheduler_for, vae_settings


def markers(scheduler, vae=None):
    return markers_in({"unet/config.json": {}, SCHEDULER: scheduler, "vae/config.json": vae or {}})


@pytest.mark.parametrize("largest", [120.0, 120])
def test_cosxl_keeps_its_sigmas_however_json_spells_them(largest):
    settings = {"_class_name": "EDMEulerScheduler", "prediction_type": "v_prediction"}
    found = markers(settings | {"sigma_max": largest, "sigma_min": 0.5})
    assert {name: float(tensor.numpy()) for name, tensor in found.items()} == {
        "edm_vpred.sigma_max": 120.0,
        "edm_vpred.sigma_min": 0.5,
    }
    assert scheduler_for(found, {}).items() >= (settings | {"sigma_max": 120.0, "sigma_min": 0.5}).items()


def test_playground_keeps_statistics_that_hold_whole_numbers():
    statistics = {"latents_mean": [-1.5, 1, 0, 2.25], "latents_std": [8.5, 6, 6.5, 5.25]}
    found = markers({"_class_name": "EDMDPMSolverMultistepScheduler"}, statistics)
    assert found["edm_mean"].shape == (1, 4, 1, 1)
    assert vae_settings(found).items() >= statistics.items()


@pytest.mark.parametrize("value", [True, "120", None, [120.0], 10**400])
def test_what_is_no_number_makes_no_marker(value):
    assert not markers({"_class_name": "EDMEulerScheduler", "prediction_type": "v_prediction", "sigma_max": value})
