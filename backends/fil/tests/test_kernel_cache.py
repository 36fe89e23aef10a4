"""Compiled code is kept between starts, and the backend does not depend on that."""

from support.forests import Forests, assert_close, table, train_xgboost


def start_and_predict(folder, cache):
    trained, rows = train_xgboost(), table(1)[0]
    folder.mkdir()
    with Forests.serve(folder, cache) as forests:
        assert_close(forests.predict(trained.files, rows), trained.predict(rows))
        return forests.server.log


def written(cache):
    return {path: path.stat().st_mtime_ns for path in cache.glob("fil/v1-*/**/*") if path.is_file()}


def test_a_second_start_reuses_the_code_and_a_damaged_cache_is_dropped(tmp_path):
    cache = tmp_path / "cache"
    start_and_predict(tmp_path / "first", cache)
    files = written(cache)
    assert files
    assert "compiling afresh" not in start_and_predict(tmp_path / "second", cache)
    assert written(cache) == files

    for path in files:
        path.write_bytes(path.read_bytes()[:40])
    assert "compiling afresh" in start_and_predict(tmp_path / "third", cache)
    assert not written(cache)


def test_a_cache_that_cannot_be_written(tmp_path):
    # Unlike permissions, a file in the way also stops root.
    (tmp_path / "file").touch()
    assert "DESPINA_CACHE moves it" in start_and_predict(tmp_path / "models", tmp_path / "file" / "cache")
