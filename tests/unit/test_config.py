"""Reading and writing atlas.toml."""

import pytest

from assets_pkg.config import load_settings, save_settings
from assets_pkg.errors import InputError


@pytest.mark.parametrize(
    ("text", "expected_remedy"),
    [
        ("tolerence = 0.01", "Did you mean `tolerance`"),
        ("gpu = 'L4'", "Did you mean `modal.gpu`"),
        ("[modal]\nmax_container = 2", "Did you mean `modal.max_containers`"),
        ("[modal]\nfactors = 2", "Move `factors` above"),
        ("engine = 'ray'", "'local', 'modal' or 'dask'"),
        ("factors = 0", "greater than or equal to 1"),
        ("tolerance = nan", "finite"),
        ("device = 'gpu'", '"cuda"'),
        ("include = 'a*'", "list"),
        ("[factor_names]\nfa3 = 'Warmth'", "centred_k5/1"),
        ("source = 'modal://v/p'\ndevice = 'cuda'", "needs a GPU"),
        ("factors = ", "not valid TOML"),
    ],
)
def test_error_names_file_and_remedy(text, expected_remedy, tmp_path):
    (tmp_path / "atlas.toml").write_text(text)
    with pytest.raises(InputError) as error_info:
        load_settings(tmp_path / "atlas.toml")
    assert expected_remedy in str(error_info.value)
    assert "atlas.toml" in str(error_info.value)


def test_saving_preserves_comments_and_tables(tmp_path):
    path = tmp_path / "atlas.toml"
    path.write_text("# user comment\nseed = 3\n\n[modal]\ncpu = 2\n")
    source = str(tmp_path / 'z"oo')
    save_settings(path, {"factors": 4, "source": source})
    settings = load_settings(path)
    assert (settings.seed, settings.factors, settings.modal.cpu, settings.source) == (3, 4, 2, source)
    assert "# user comment" in path.read_text()
    assert str(tmp_path) not in path.read_text()
