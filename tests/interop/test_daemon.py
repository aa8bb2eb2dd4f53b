import shutil
import time

from tests.helpers.paths import PROGRAM
from tests.helpers.waiting import wait_until
from tests.helpers.zoos import WEIGHTS_FILE, assert_gram_matches_dense
from tests.interop.servers import run_server


def test_each_change_gives_one_correct_build(home, zoo):
    home.save_settings(settle_seconds=1)
    home.build_zoo(zoo)
    original_weights = (zoo.directory / "a00" / WEIGHTS_FILE).read_bytes()
    changes = [
        (lambda: zoo.write_adapter("new"), 13),
        (lambda: zoo.write_adapter("a00", seed=1), 13),
        (lambda: shutil.rmtree(zoo.directory / "a01"), 0),
        (lambda: (zoo.directory / "a00" / WEIGHTS_FILE).write_bytes(original_weights), 0),
        (lambda: home.save_settings(factors=1), 0),  # a run reads the settings again, without a reload
    ]
    with run_server([PROGRAM, "ui", "--home", home.directory]):
        for build_id, (apply_change, expected_pair_count) in enumerate(changes, 2):
            apply_change()
            wait_until(lambda build_id=build_id: home.fetch_value("SELECT max(build_id) FROM builds") >= build_id)
            assert home.fetch_rows("SELECT build_id, started_by FROM builds WHERE is_current") == [(build_id, "sensor")]
            assert home.fetch_metric("pairs_computed") == expected_pair_count
            assert_gram_matches_dense(home.fetch_gram(), zoo.directory)
        time.sleep(20)  # long enough for a second build of the same change
    assert home.fetch_metric("k", "fa_centred_hypothesis") == 1
    assert home.fetch_column("SELECT status FROM builds") == ["success"] * 6
