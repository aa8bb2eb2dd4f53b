"""A build that fails or is rejected does not replace the settings that work."""

import pytest


def test_failed_build_restores_settings(built_home, zoo):
    settings_path = built_home.directory / "atlas.toml"
    original_text = settings_path.read_text()
    stderr = built_home.run("build", zoo.labels_path, expect_failure=True).stderr
    assert "source was" in stderr
    assert "not saved" in stderr
    assert settings_path.read_text() == original_text


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["no/such/zoo"], "does not exist"),
        (["--factors", 0], "--factors cannot be 0"),
        (["--engine", "modal"], "Modal cannot read the local path"),
    ],
)
def test_invalid_option_is_not_saved(arguments, expected_message, home, zoo):
    home.save_settings(source=str(zoo.directory))
    original_text = (home.directory / "atlas.toml").read_text()
    assert expected_message in home.run("build", *arguments, expect_failure=True).stderr
    assert (home.directory / "atlas.toml").read_text() == original_text


@pytest.mark.parametrize("setting", [{"schedule": "nightly"}, {"timezone": "Mars/Base"}])
def test_invalid_schedule_is_rejected(setting, home, zoo):
    home.save_settings(**setting)
    assert "five cron fields" in home.run("build", zoo.directory, expect_failure=True).stderr
