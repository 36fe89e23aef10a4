"""What a plugin's author sees when a plugin is right, and when it is wrong."""

import gc
import os
import sys
import textwrap
from dataclasses import dataclass

import numpy as np
import pytest

import despina
from despina.backend import TensorModel
from despina.cli import main
from despina.plugins import BackendSpec, hookimpl
from despina.plugins.settings import setting

CONFIG = """backend: "copying"
input { name: "X" data_type: TYPE_INT32 dims: 1 }
output { name: "Y" data_type: TYPE_INT32 dims: 1 }"""
ONE = {"X": np.ones(1, np.int32)}


class Copying(TensorModel):
    def run(self, inputs, outputs):
        return {"Y": inputs["X"]}


@dataclass(frozen=True)
class Scaling:
    """Scaling"""

    scale_by: int = setting(1, "multiply each input by this")


class Scaler:
    """A backend, a flag, and an interceptor with state for each server."""

    def __init__(self):
        self.events = []

    @hookimpl
    def despina_backends(self):
        return [BackendSpec("copying", f"{__name__}:Copying", filenames=("model.txt",))]

    @hookimpl
    def despina_settings(self):
        return [Scaling]

    @hookimpl
    def despina_configure(self, options):
        return ScalerState(options[Scaling].scale_by, self.events)


class ScalerState:
    def __init__(self, factor, events):
        self.factor, self.events = factor, events

    @hookimpl
    def despina_intercept(self, next):
        def scale(request):
            request.inputs["X"] = request.inputs["X"] * self.factor
            next(request)

        return scale

    @hookimpl
    def despina_started(self, names):
        self.events.append(f"started {list(names)}")

    @hookimpl
    async def despina_close(self):
        self.events.append("closed")


def broken(**hooks):
    return type("Broken", (), hooks)()


def raising(hook):
    return broken(**{hook: hookimpl(lambda self: 1 / 0)})


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "models/m/1").mkdir(parents=True)
    (tmp_path / "models/m/1/model.txt").write_text("weights")
    (tmp_path / "models/m/config.pbtxt").write_text(CONFIG)
    return tmp_path / "models"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a package whose entry point `acme` has this source."""

    def install(source, group="despina"):
        site = tmp_path / "site"
        (site / "acme_plugin-1.2.dist-info").mkdir(parents=True)
        (site / "acme_plugin-1.2.dist-info/METADATA").write_text("Name: acme-plugin\nVersion: 1.2\n")
        (site / "acme_plugin-1.2.dist-info/entry_points.txt").write_text(f"[{group}]\nacme = acme_plugin\n")
        (site / "acme_plugin.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(site)

    yield install
    sys.modules.pop("acme_plugin", None)


def answer(server):
    return server.infer("m", ONE)["Y"].item()


# Servers share nothing.


def test_a_server_that_is_started_twice_configures_its_plugins_afresh(repository):
    server = despina.Server(repository, plugins=[scaler := Scaler()], scale_by=3)
    for _ in range(2):
        with server:
            assert answer(server) == 3
            with pytest.raises(despina.Error, match="running already"):
                server.start()
    assert scaler.events == ["started ['m']", "closed"] * 2


def test_two_servers_with_one_plugin_keep_their_own_state(repository):
    scaler = Scaler()
    with despina.Server(repository, plugins=[scaler], scale_by=2) as first:
        with despina.Server(repository, plugins=[scaler], scale_by=5) as second:
            assert (answer(first), answer(second)) == (2, 5)
        assert (answer(first), scaler.events.count("closed")) == (2, 1)
    with pytest.raises(despina.Error, match="there is no option 'scale_by'"):
        despina.Server(repository, scale_by=2)


# A hook that could never be called.


async def configure_later(self):
    pass


@pytest.mark.parametrize(
    ("hooks", "fault"),
    [
        ({"despina_confgure": hookimpl(lambda self: None)}, "no hook 'despina_confgure'; did you mean 'despina_config"),
        ({"despina_configure": hookimpl(lambda self, motor: None)}, "its hook 'despina_configure'.*'motor'"),
        ({"despina_configure": lambda self: None}, "despina_configure lacks the decorator @hookimpl"),
        ({"despina_configure": hookimpl(configure_later)}, "despina_configure is async"),
        ({"despina_configure": hookimpl(wrapper=True)(lambda self: (yield))}, "is a wrapper"),
    ],
)
def test_a_hook_that_is_declared_wrongly_is_refused(repository, hooks, fault):
    with pytest.raises(despina.Error, match=f"plugin 'Broken' cannot be used: .*{fault}"):
        despina.Server(repository, plugins=[broken(**hooks)])
    keeps_state = type("Stateful", (), {"despina_configure": hookimpl(lambda self: broken(**hooks))})()
    with pytest.raises(despina.Error, match=f"plugin 'Stateful' .* cannot be used: .*{fault}"):
        despina.Server(repository, plugins=[keeps_state]).start()


def test_an_optional_hook_of_a_later_release_is_accepted(repository):
    later = broken(despina_future=hookimpl(optionalhook=True)(lambda self: None))
    with despina.Server(repository, plugins=[Scaler(), later]) as server:
        assert answer(server) == 1


# A hook that raises.

BLAMED = r"plugin 'Broken' \(passed to Server\) raised ZeroDivisionError in "


@pytest.mark.parametrize(
    "hook",
    [
        *("despina_route", "despina_instance_limiter", "despina_started", "despina_serving"),
        *("despina_select_versions", "despina_load", "despina_check_config", "despina_scheduler"),
        *("despina_model_loaded", "despina_intercept"),
    ],
)
def test_a_hook_that_raises_at_start_or_at_load_is_named_and_the_plugins_are_closed(repository, hook):
    scaler = Scaler()
    with pytest.raises(despina.Error, match=BLAMED + hook):
        despina.Server(repository, plugins=[scaler, raising(hook)]).start()
    assert scaler.events[-1] == "closed"


def test_a_failure_to_configure_closes_the_plugins_that_were_configured(repository):
    with pytest.raises(despina.Error, match=BLAMED + "despina_configure"):
        # The plugin that was added last is configured first.
        despina.Server(repository, plugins=[raising("despina_configure"), scaler := Scaler()]).start()
    assert scaler.events == ["closed"]


def test_a_failure_to_configure_is_named_and_leaves_no_descriptor_open(repository):
    server = despina.Server(repository, plugins=[raising("despina_configure")])
    counts = []
    for _ in range(2):
        with pytest.raises(despina.Error, match=BLAMED + "despina_configure"):
            server.start()
        gc.collect()
        counts.append(len(os.listdir("/dev/fd")))
    assert counts[1] <= counts[0]


@pytest.mark.parametrize("error", [ZeroDivisionError("oh"), despina.Error("oh")])
def test_a_hook_that_raises_at_close_is_named_and_the_others_still_close(repository, caplog, error):
    class Broken:
        @hookimpl(tryfirst=True)
        async def despina_close(self):
            raise error

    with despina.Server(repository, plugins=[scaler := Scaler(), Broken()]):
        pass
    assert f"plugin 'Broken' (passed to Server) raised {type(error).__name__} in despina_close: oh" in caplog.text
    assert scaler.events[-1] == "closed"


# Flags.


@dataclass(frozen=True)
class Clashing:
    exit_on_error: bool = setting(False, "a flag of the core's")


@pytest.mark.parametrize(
    ("group", "fault"),
    [
        (Clashing, "both Despina and plugin 'Broken' .* have the flag --exit-on-error"),
        (Scaling, "both plugin 'Scaler' .* and plugin 'Broken' .* have the flag --scale-by"),
        (dict, "plugin 'Broken' .* lists dict, which is not a dataclass"),
    ],
)
def test_a_flag_that_cannot_be_added_is_refused(repository, group, fault):
    with pytest.raises(despina.Error, match=fault):
        despina.Server(repository, plugins=[Scaler(), broken(despina_settings=hookimpl(lambda self: [group]))])


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        (["--disable-plugin=on_demand", "--load-on-demand"], "no flag '--load-on-demand'"),
        (["--load-on-demand=true", "--disable-plugin", "on_demand"], "(disabled plugins: on_demand)"),
        (["--disable-plugin=on_demnd"], "'on_demnd', which is no plugin; did you mean 'on_demand'?"),
        (["--scale-by=2"], "there is no flag '--scale-by'"),
    ],
)
def test_the_flag_of_a_plugin_that_is_not_there_is_refused(repository, capsys, flags, fault):
    assert main(["serve", str(repository), *flags]) == 1
    assert fault in capsys.readouterr().err


def test_a_plugin_that_is_passed_in_can_be_disabled(repository):
    with pytest.raises(despina.Error, match=r"no option 'scale_by'.*\(disabled plugins: Scaler\)"):
        despina.Server(repository, plugins=[Scaler()], disable_plugin="Scaler", scale_by=2)


# Installed plugins.


def listed(capsys, name):
    (row,) = [line for line in capsys.readouterr().out.splitlines() if line.split()[:1] == [name]]
    return " ".join(row.split())


def test_the_list_says_where_each_plugin_comes_from_and_what_it_does(install, capsys):
    install('"""Counts anvils."""')
    assert main(["plugins"]) == 0
    assert listed(capsys, "acme") == "acme acme-plugin 1.2 Counts anvils."
    main(["plugins"])
    assert listed(capsys, "rollouts").startswith("rollouts built-in Stages a version")


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("import anvils", "raised ModuleNotFoundError: No module named 'anvils'"),
        ("raise SystemExit('no licence')", "raised SystemExit: no licence"),
        ("def despina_close(): pass", "lacks the decorator"),
        ("import despina.plugins as p\n@p.hookimpl\ndef despina_backends(): return ['x']", "is not a BackendSpec"),
    ],
)
def test_a_broken_installed_plugin_is_reported_and_costs_only_itself(
    install, repository, capsys, caplog, source, fault
):
    install(source)
    assert main(["plugins"]) == 1
    row = listed(capsys, "acme")
    assert row.startswith("acme acme-plugin 1.2 failed:") and fault in row
    with despina.Server(repository, plugins=[Scaler()]) as server:
        assert answer(server) == 1
    assert "plugin 'acme' cannot be used" in caplog.text and fault in caplog.text


AUTHENTICATOR = """
from despina.plugins import hookimpl

@hookimpl
def despina_authenticator():
    return None
"""


@pytest.mark.parametrize(
    ("source", "group", "fault"),
    [
        ("import anvils", "despina.access", "guards access, and cannot be used: .*'anvils'; --disable-plugin=acme"),
        (AUTHENTICATOR.replace("authenticator", "autenticator"), "despina.access", "guards access, and cannot be used"),
        (AUTHENTICATOR.replace("@hookimpl", ""), "despina", "guards access, and cannot be used"),
        (AUTHENTICATOR, "despina", "has an authenticator, so its entry point must be in the group 'despina.access'"),
    ],
    ids=["not importable", "misspelt", "unmarked", "in the ordinary group"],
)
def test_a_fault_in_a_plugin_that_guards_access_stops_the_start(install, repository, source, group, fault):
    install(source, group)
    with pytest.raises(despina.Error, match=rf"plugin 'acme' \(acme-plugin 1.2\) {fault}"):
        despina.Server(repository, plugins=[Scaler()]).start()
    with despina.Server(repository, plugins=[Scaler()], disable_plugin="acme") as server:
        assert answer(server) == 1


def test_a_disabled_plugin_is_not_imported(install, repository, caplog):
    install("")
    with despina.Server(repository, plugins=[Scaler()], disable_plugin=["acme"]) as server:
        assert answer(server) == 1
    assert "acme_plugin" not in sys.modules and "acme" not in caplog.text
