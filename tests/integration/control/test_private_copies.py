"""What is loaded does not change until it is loaded again, and a model still finds and keeps what is around it."""

import contextlib
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.control import PYTHON, Control, adder, error, ok, script, serve, write_adder
from support.triton import wait_until

from despina.testing import ServerProcess, write_model

EXPLICIT = "--model-control-mode=explicit"
HERE = "pathlib.Path(__file__).parent"
CRASH = "x == 1 and os._exit(1)"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture(scope="module")
def models(project):
    (project / "models").mkdir()
    return project / "models"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def api(models, cache):
    with serve(models, EXPLICIT, env={"DESPINA_CACHE": str(cache)}) as api:
        yield api


def save_with_external_weights(file, amount, location="weights.bin"):
    (file.parent / location).parent.mkdir(parents=True, exist_ok=True)
    model = onnx.load_from_string(adder(amount, ballast=2 << 20))
    onnx.save(model, file, save_as_external_data=True, location=location)
    return file.parent / location


def overwrite(file, amount):
    """As `cp` does: into the same file."""
    file.write_bytes(np.full(file.stat().st_size // 4, amount, np.float32).tobytes())


def copies_of(cache, name):
    # Unlike a glob, a walk passes over folders that the server removes meanwhile.
    found = [Path(folder, name) for folder, _, files in os.walk(cache / "loaded") if name in files]
    return [path for path in found if not path.is_symlink()]


def test_mapped_weights_can_be_overwritten_cut_short_and_removed(api, models):
    weights = save_with_external_weights(models / "mapped/1/model.onnx", 1)
    ok(api.load("mapped"))
    overwrite(weights, 2)
    assert api.infer("mapped") == 1
    ok(api.load("mapped"))
    assert api.infer("mapped") == 2
    weights.write_bytes(b"")
    assert api.infer("mapped") == 2
    shutil.rmtree(models / "mapped")
    assert api.infer("mapped") == 2


@pytest.mark.parametrize("location", ["ranker.onnx.data", "w.bin", "weights/all"])
def test_so_can_those_of_a_file_that_is_served_alone(tmp_path, location):
    weights = save_with_external_weights(tmp_path / "downloads/ranker.onnx", 1, location)
    (tmp_path / "downloads/holiday.mp4").write_text("no part of the model")
    with serve(tmp_path / "downloads/ranker.onnx", env={"DESPINA_CACHE": str(tmp_path / "cache")}) as api:
        overwrite(weights, 2)
        assert api.infer("ranker") == 1
        assert copies_of(tmp_path / "cache", "ranker.onnx") and not copies_of(tmp_path / "cache", "holiday.mp4")
    assert not list(tmp_path.glob("cache/loaded/v1/work/*"))


def test_a_late_import_and_a_restarted_worker_read_what_was_loaded(api, models):
    code = script("__import__('late').AMOUNT", before=CRASH)
    folder = write_model(models, "lazy", PYTHON, {"1/model.py": code, "1/late.py": "AMOUNT = 1"})
    ok(api.load("lazy"))
    (folder / "1/late.py").write_text("AMOUNT = 2")
    assert api.infer("lazy") == 1
    shutil.rmtree(folder)
    assert api.request("lazy", 1).status_code == 500
    assert api.infer("lazy") == 1
    assert api.reason("lazy") == ""


def test_so_does_a_late_import_of_a_script_that_is_served_alone(tmp_path):
    declare = """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [1, 1]})
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [1, 1]})
        return config
"""
    files = {"ranker.py": script("__import__('late').AMOUNT") + declare, "late.py": "from parts import AMOUNT"}
    folder = write_model(tmp_path, "code", None, files | {"parts/__init__.py": "AMOUNT = 1"})
    with serve(folder / "ranker.py") as api:
        shutil.rmtree(folder)
        assert api.infer("ranker") == 1


def test_what_a_models_links_lead_to_is_its_own_too(api, models, project):
    (source := project / "src").mkdir()
    (source / "amount.txt").write_text("1")
    beside_the_real_file = "float(pathlib.Path(__file__).resolve().with_name('offset.txt').read_text())"
    (source / "main.py").write_text(script(f"float(({HERE} / 'amount').read_text()) + {beside_the_real_file}"))
    (source / "offset.txt").write_text("10")
    folder = write_model(project / "store", "linked-v3", PYTHON, {"1/unused": ""})
    for name, target in {"model.py": "../../../src/main.py", "amount": source / "amount.txt", "loop": ".."}.items():
        (folder / "1" / name).symlink_to(target)
    (models / "linked").symlink_to(folder)
    ok(api.load("linked"))
    (source / "amount.txt").write_text("2")
    assert api.infer("linked") == 11


@pytest.mark.parametrize("others", [0, 300])
def test_a_model_reaches_its_neighbours_and_its_project(api, models, project, others):
    for number in range(others):
        (models / f"other{number}").mkdir()
    write_model(models, "vocabulary", None, {"1/size": "3"})
    (project / "common.py").write_text("AMOUNT = 4")
    initialize = f"import sys; sys.path.append(str({HERE}.parents[2])); self.up = args['model_repository'] + '/..'"
    code = script("__import__('common').AMOUNT + int(open(self.up + '/vocabulary/1/size').read())", initialize)
    write_model(models, f"reaching{others}", PYTHON, {"1/model.py": code})
    ok(api.load(f"reaching{others}"))
    assert api.infer(f"reaching{others}") == 7


def writer(answer="0"):
    """Writes a file as it starts, and adds a line to another for each request."""
    initialize = f"os.makedirs({HERE} / 'made', exist_ok=True); ({HERE} / 'made/table').write_text('built')"
    return {"1/model.py": script(answer, initialize, f"({HERE} / 'log').open('a').write(f'{{x.item():g}}\\n')")}


def test_what_a_model_writes_beside_itself_reaches_the_repository(api, models):
    folder = write_model(models, "writing", PYTHON, writer())
    ok(api.load("writing"))
    assert (folder / "1/made/table").read_text() == "built"
    api.infer("writing", 5)
    (folder / "config.pbtxt").write_text(PYTHON.replace("max_batch_size: 4", "max_batch_size: 8"))
    ok(api.load("writing"))
    api.infer("writing", 6)
    ok(api.unload("writing"))
    wait_until(lambda: (folder / "1/log").read_text().split() == ["5", "6"])


def test_it_is_kept_apart_from_files_that_have_replaced_the_models(api, models):
    folder = write_model(models, "replaced", PYTHON, writer())
    ok(api.load("replaced"))
    api.infer("replaced", 5)
    shutil.rmtree(folder)
    write_model(models, "replaced", PYTHON, {"1/model.py": script("22")})
    ok(api.load("replaced"))
    assert api.infer("replaced") == 22
    assert [path.name for path in (folder / "1").iterdir()] == ["model.py"]
    [kept] = folder.glob(".written-*/1/log")
    assert kept.read_text() == "5\n" and str(kept.parents[1]) in api.server.log


def finalizing(initialize, finalize, before="pass", answer="0"):
    return {"1/model.py": f"{script(answer, initialize, before)}\n    def finalize(self):\n        {finalize}\n"}


def unload(api, cache, name):
    ok(api.unload(name))
    wait_until(lambda: not subprocess.run(["find", cache, "-path", f"*/work/*/{name}/1"], capture_output=True).stdout)


def reload(api, folder):
    with (folder / "config.pbtxt").open("a") as config:
        config.write(f'\nparameters {{ key: "at{config.tell()}" value {{ string_value: "" }} }}')
    ok(api.load(folder.name))


def test_it_gets_there_while_the_model_serves(api, models):
    folder = write_model(models, "serving", PYTHON, writer())
    ok(api.load("serving"))
    api.infer("serving", 5)
    wait_until(lambda: (folder / "1/log").exists() and (folder / "1/log").read_text() == "5\n")


def test_a_lock_that_the_model_removes_does_not_stop_its_next_load(api, models, cache):
    take = f"os.mkdir({HERE} / 'lock'); open({HERE} / 'lock/pid', 'x')"
    folder = write_model(models, "locking", PYTHON, finalizing(take, f"__import__('shutil').rmtree({HERE} / 'lock')"))
    for _ in range(2):
        ok(api.load("locking"))
        assert (folder / "1/lock/pid").exists()
        unload(api, cache, "locking")
        assert not (folder / "1/lock").exists()


def test_cleaning_the_cache_removes_nothing_from_the_repository(api, models, cache):
    folder = write_model(models, "cleaned", PYTHON, writer())
    ok(api.load("cleaned"))
    [copy] = cache.glob("loaded/**/cleaned/1/made")
    (copy.parent / "model.py").unlink()
    shutil.rmtree(copy)
    unload(api, cache, "cleaned")
    assert (folder / "1/model.py").exists() and (folder / "1/made/table").exists()
    assert not list(folder.glob(".written-*"))


def test_a_database_keeps_every_row_through_reloads_and_leaves_no_journal(api, models, cache):
    connect = f"self.db = __import__('sqlite3').connect({HERE} / 'db', isolation_level=None, check_same_thread=False)"
    insert = "self.db.execute('insert into seen values (?)', [x.item()])"
    files = finalizing(f"{connect}; self.db.execute('select * from seen').fetchall()", "self.db.close()", insert)
    folder = write_model(models, "storing", PYTHON, files)
    killed = "import os, sqlite3; db = sqlite3.connect('db'); db.executescript(input()); os._exit(0)"
    statements = b"pragma journal_mode=wal; create table seen (x); insert into seen values (4)"
    subprocess.run([sys.executable, "-c", killed], input=statements, cwd=folder / "1", check=True)
    assert (folder / "1/db-wal").exists()
    for value in (5, 6, 7):
        reload(api, folder)
        api.infer("storing", value)
    unload(api, cache, "storing")
    assert sorted(path.name for path in (folder / "1").iterdir()) == ["db", "model.py"]
    with contextlib.closing(sqlite3.connect(folder / "1/db")) as db:
        assert db.execute("select * from seen").fetchall() == [(4,), (5,), (6,), (7,)]


@pytest.mark.parametrize("whole", [False, True])
def test_what_the_old_copy_writes_last_does_not_divert_the_new_one(api, models, cache, whole):
    name, state = f"saving{whole}", f"({HERE} / 'state')"
    save = f"{state}.unlink(); " * whole + f"{state}.open('a').write(self.seen)"
    files = finalizing("self.seen = ''", save, "self.seen += f'{x.item():g}'") | {"1/state": "4"}
    folder = write_model(models, name, PYTHON, files)
    ok(api.load(name))
    api.infer(name, 5)
    reload(api, folder)
    wait_until(lambda: (folder / "1/state").read_text().endswith("5"))
    api.infer(name, 6)
    unload(api, cache, name)
    assert (folder / "1/state").read_text() == ("6" if whole else "456")
    assert [path.read_text() for path in folder.glob(".written-*/1/state")] == ["5"] * whole


def test_a_reload_reads_a_file_that_was_replaced_with_its_size_and_time_kept(api, models):
    folder = write_model(models, "disguised", PYTHON, {"1/model.py": script(f"int(({HERE} / 'n').read_text())")})
    for amount in (1, 2):
        (folder / "1/n").write_text(str(amount))
        shutil.copystat(folder / "1/model.py", folder / "1/n")
        ok(api.load("disguised"))
        assert api.infer("disguised") == amount


def test_what_is_written_after_the_folder_has_gone_is_kept_in_the_cache(api, models, cache, tmp_path):
    folder = write_model(models, "moved", PYTHON, writer())
    ok(api.load("moved"))
    folder.rename(tmp_path / "moved")
    api.infer("moved", 5)
    unload(api, cache, "moved")
    [kept] = cache.glob("loaded/v1/kept/moved/*/1/log")
    assert kept.read_text() == "5\n" and not folder.exists()
    wait_until(lambda: f"kept in {kept.parents[1]}" in api.server.log)


def test_so_is_a_file_that_the_repository_refuses_while_the_others_are_returned(api, models, cache):
    save = f"os.mkdir({HERE} / 'a'); [({HERE} / name).write_text('saved') for name in ('a/state', 'b/state')]"
    folder = write_model(models, "refused", PYTHON, finalizing("pass", save) | {"1/b/unused": ""})
    for _ in range(2):
        ok(api.load("refused"))
        (folder / "1/a").write_text("no folder can be made here")
        unload(api, cache, "refused")
        (folder / "1/a").unlink()
    assert (folder / "1/b/state").read_text() == "saved"
    [kept] = cache.glob("loaded/v1/kept/refused/*/1/a/state")
    assert kept.read_text() == "saved"


def test_writing_the_same_again_is_no_change_for_another_server_to_follow(api, models, cache):
    folder = write_model(models, "repeating", PYTHON, writer())
    times = set()
    for _ in range(2):
        ok(api.load("repeating"))
        unload(api, cache, "repeating")
        times.add((folder / "1/made/table").stat().st_ctime_ns)
    assert len(times) == 1


def test_it_is_no_change_to_poll_mode_and_outlasts_a_killed_server(tmp_path):
    models, env = tmp_path / "models", {"DESPINA_CACHE": str(tmp_path / "cache")}
    folder = write_model(models, "writing", PYTHON, writer())
    flags = ("--model-control-mode=poll", "--repository-poll-secs=0.05")
    with ServerProcess(models, *flags, env=env) as server, (api := Control(server)).http:
        api.infer("writing", 5)
        for name in ("one", "poll", "after", "another"):
            write_adder(models, name, 1)
            wait_until(lambda name=name: api.ready(name))
        assert api.server.log.count("loaded 'writing'") == 1
        api.server.stop(signal.SIGKILL)
    with serve(models, EXPLICIT, "--load-model=one", env=env):
        assert (folder / "1/log").read_text() == "5\n"
        assert len(list(tmp_path.glob("cache/loaded/v1/work/*"))) == 1


def test_the_disk_holds_only_the_loaded_versions_and_each_large_file_once(api, models, cache):
    weights = save_with_external_weights(models / "first/2/model.onnx", 1, "shared.bin")
    write_model(models, "first", None, {"1/unserved.bin": "old"})
    (models / "second").symlink_to("first")
    for name in ("first", "second"):
        ok(api.load(name))
    [inode] = {path.stat().st_ino for path in copies_of(cache, "shared.bin")}
    assert inode != weights.stat().st_ino and len(copies_of(cache, "shared.bin")) == 2
    assert not copies_of(cache, "unserved.bin")
    for name in ("first", "second"):
        ok(api.unload(name))
    wait_until(lambda: not any("shared.bin" in files for _, _, files in os.walk(cache)))


def test_a_fault_names_the_file_in_the_repository(api, models, cache):
    folder = write_model(models, "faulty", PYTHON, {"1/model.py": "1 / 0"})
    message = error(api.load("faulty"))
    assert f"{folder}/1/model.py" in message and str(cache) not in message


def test_with_no_room_for_a_copy_the_load_says_what_to_do(api, models, cache):
    folder = write_adder(models, "huge", 1)
    with (folder / "1/weights").open("wb") as sparse:
        sparse.truncate(10 * shutil.disk_usage(cache).free)
    reply = api.load("huge")
    clones = subprocess.run(["cp", "--reflink=always", folder / "1/weights", cache / "clone"], capture_output=True)
    for path in (folder / "1/weights", cache / "clone"):
        path.unlink(missing_ok=True)
    if clones.returncode == 0:
        ok(reply)  # This file system shares blocks, so a copy needs no room.
    else:
        assert all(words in error(reply, 503) for words in ("weights has", "DESPINA_CACHE", "--load-in-place=huge"))


def test_a_copy_has_the_same_path_at_each_start_so_that_compilers_find_their_caches(tmp_path):
    write_model(tmp_path / "models", "telling", PYTHON, {"1/model.py": script(initialize="print('at', __file__)")})
    paths = []
    for _ in range(2):
        env = {"DESPINA_CACHE": str(tmp_path / "cache"), "PYTHONUNBUFFERED": "1"}
        with serve(tmp_path / "models", "--load-in-place=teling", env=env) as api:
            paths += re.findall(r"at (/.*model\.py)", api.server.log)
            assert "--load-in-place names model 'teling', which no repository has" in api.server.log
    first, second = paths
    assert first == second and first.startswith(str(tmp_path / "cache"))


def test_with_no_cache_to_write_in_the_copy_is_a_temporary_one(tmp_path):
    weights = save_with_external_weights(tmp_path / "models/mapped/1/model.onnx", 1)
    (temporary := tmp_path / "tmp").mkdir()
    env = {"DESPINA_CACHE": str(Path(sys.executable, "below a file")), "TMPDIR": str(temporary)}
    with ServerProcess(tmp_path / "models", env=env) as server, (api := Control(server)).http:
        overwrite(weights, 2)
        assert api.infer("mapped") == 1
        api.server.stop(signal.SIGKILL)
    assert list(temporary.rglob("weights.bin"))
    with serve(tmp_path / "models", env=env):
        assert len(list(temporary.rglob("weights.bin"))) == 1
    assert not list(temporary.rglob("weights.bin"))


def test_a_model_that_is_loaded_in_place_says_when_a_worker_restarts_from_other_files(tmp_path):
    def write(value):
        write_model(tmp_path, "edited", PYTHON, {"1/model.py": script(value, before=CRASH)})

    write("1")
    with serve(tmp_path, EXPLICIT, "--load-model=edited", "--load-in-place=edited") as api:
        write("22")
        assert (api.infer("edited"), api.reason("edited")) == (1, "")
        assert api.request("edited", 1).status_code == 500
        assert api.infer("edited") == 22
        words = "has restarted from files that changed after the model was loaded (1/model.py)"
        wait_until(lambda: words in api.reason("edited"))
        assert api.server.log.count(words) == 1 and api.ready("edited")
        ok(api.load("edited"))
        assert api.reason("edited") == ""


def test_the_index_has_the_fault_of_a_load_that_follows_an_unload(api, models):
    folder = write_adder(models, "misspelt", 1)
    ok(api.load("misspelt"))
    ok(api.unload("misspelt"))
    (folder / "config.pbtxt").write_text("max_bach_size: 4")
    assert "max_bach_size" in error(api.load("misspelt"))
    wait_until(lambda: "unloaded 'misspelt'" in api.server.log)
    [row] = api.index("misspelt")
    assert row["state"] == "UNAVAILABLE" and "did you mean 'max_batch_size'" in row["reason"]
    ok(api.unload("misspelt"))
    assert api.reason("misspelt") == "unloaded"
