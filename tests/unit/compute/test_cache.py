import errno
from unittest.mock import Mock

import pytest

from assets_pkg.compute import cache


@pytest.mark.parametrize("error_number", [errno.EACCES, errno.EROFS])
def test_read_only_cache_returns_computed_value(error_number, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "write_value", Mock(side_effect=OSError(error_number, "Read-only")))
    assert cache.Cache(tmp_path).get_or_compute("key", int, lambda: 7) == 7


def test_full_disk_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "write_value", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(OSError, match="No space left"):
        cache.Cache(tmp_path).put("key", 7, int)
