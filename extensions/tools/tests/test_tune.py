"""`despina tune`: its edits, its search on simulated models, and whole runs."""

import math
import random
import statistics
from types import SimpleNamespace

import pytest
import torch
from support.loader import tensors
from support.onnx_models import identity, onnx_file
from support.row_graphs import ACROSS_ROWS, single
from support.tools_models import ROW, python_model
from support.torch_models import scripted

from despina import Error
from despina.config import fill_defaults
from despina.testing import load_config, write_model
from despina_tools.tune import command, loader, session, space, trials
from despina_tools.tune.editing import parse
from despina_tools.tune.search import Search
from despina_tools.tune.space import Point
from despina_tools.tune.trials import MAX_CLIENTS, Bench, Probe, next_clients, stalled
from despina_tools.tune.variants import Variant
from despina_tools.tune.verdict import verdict_of

POINT = Point(batch=16, delay_us=0, instances=2, threads=3)


def completed(text):
    return fill_defaults({**parse(text), "name": "m", "backend": "onnxruntime"}, gpus=(), cpu_instances=1)


def candidates(text, cores, *flags):
    parsed = command.parser().parse_args(["m", "--latency-budget=20ms", *flags])
    return space.points(completed(text), parsed, cores, lambda: False)


def test_an_edit_keeps_comments_and_layout():
    before = """\
# max_batch_size: 1 was too low }
max_batch_size: 8  # for now
dynamic_batching {
  max_queue_delay_microseconds: 100
}
instance_group [
  {
    kind: KIND_CPU
  },
]
parameters [{ key: 'other' value { string_value: "}" } }, { value: { string_value: "1" } key: "intra_op_thread_count" }]
"""
    after = (
        before.replace("8  #", "16  #")
        .replace("max_queue_delay_microseconds: 100", "preferred_batch_size: [ 16 ]")
        .replace("KIND_CPU\n", "KIND_CPU\n    count: 2\n")
        .replace('"1"', '"3"')
    )
    assert space.edited(before, completed(before), POINT) == after


@pytest.mark.parametrize(
    "text",
    [
        "",
        "max_batch_size: 64 # no final newline",
        "max_batch_size:64,dynamic_batching:<preferred_batch_size:2;preferred_batch_size:[4,8,],priority_levels:0>",
        "dynamic_batching { max_queue_delay_microseconds: 5, preserve_ordering: true } instance_group: [{count: 9}]",
        "dynamic_batching { # why\n} instance_group [] parameters { key: 'a' value { string_value: 'b' 'c' } }",
    ],
)
def test_an_edit_means_what_it_should_in_any_style(text):
    old, new = parse(text), parse(space.edited(text, completed(text), POINT))
    assert new["max_batch_size"] == max(old["max_batch_size"], 16)
    batcher = new["dynamic_batching"]
    assert (batcher["preferred_batch_size"], batcher["max_queue_delay_microseconds"]) == ([16], 0)
    assert batcher["preserve_ordering"] == ("preserve_ordering" in text)
    assert [group["count"] for group in new["instance_group"]] == [2]
    assert new["parameters"] == {**old["parameters"], "intra_op_thread_count": {"string_value": "3"}}


def test_candidates_suit_the_model_and_the_machine():
    points = candidates("max_batch_size: 8 dynamic_batching {}", 4)
    assert {point.batch for point in points} == {1, 2, 4, 8, 16, 32, 64}
    assert max(point.instances * point.threads for point in points) == 4
    for text in ("", "max_batch_size: 8", "max_batch_size: 8 sequence_batching {}"):
        assert {(point.batch, point.delay_us) for point in candidates(text, 4)} == {(None, None)}


def simulated(generator, cores):
    """Throughput within a budget of 20 ms, for a model with a fixed cost a batch and a cost a row."""
    fixed, row = 10 ** generator.uniform(-2, 0.6), 10 ** generator.uniform(-2.3, 0.5)
    parallel, sharing, serving = generator.uniform(0.1, 0.95), generator.uniform(0.5, 1), generator.uniform(0, 0.04)
    unaided, cache = generator.uniform(0.4, 1), generator.choice([8, 32, 1000])
    backlog = generator.random() < 0.5

    def throughput(point):
        wait = point.delay_us / 1000
        rates = [0]
        # The delay fills batches, and takes from the budget.
        most = math.ceil(point.batch * (1 - (1 - unaided) * math.exp(-wait)))
        # Requests that have waited it out go together, whatever the preferred size.
        for rows in range(1, (64 if wait and backlog else most) + 1):
            work = row * rows * (1 + 0.15 * max(0, math.log2(rows / cache)))
            time = (fixed + work * (1 - parallel + parallel / point.threads)) * point.instances ** (1 - sharing)
            time *= max(1, point.instances * point.threads / cores)
            rate = 1000 / (time / rows / point.instances + serving)
            rates.append(rate * min(1, 20 / (2 * time + wait)) ** 2)
        return rates[-1] if not point.delay_us else max(rates) * (1 - wait / 40)

    return throughput


@pytest.mark.parametrize(
    ("cores", "flags"), [(2, ("--batch-sizes=1,4,8,16,32,64", "--delays=0,2ms")), (2, ()), (8, ())]
)
def test_a_quarter_of_the_trials_nearly_always_lands_within_a_tenth_of_the_best(cores, flags):
    points, shares = candidates("max_batch_size: 64 dynamic_batching {}", cores, *flags), []
    for seed in range(100):
        generator, search, scores = random.Random(seed), Search(points), {}
        truth = dict(zip(points, map(simulated(generator, cores), points), strict=True))
        for _ in range(min(len(points) // 4, 30)):
            point = search.next(scores)
            scores[point] = truth[point] * generator.gauss(1, 0.04)
        finalists = sorted(scores, key=scores.get)[-3:]
        shares.append(max(map(truth.get, finalists)) / max(truth.values()))
    assert sum(share >= 0.9 for share in shares) >= 90 and statistics.mean(shares) > 0.97


@pytest.mark.parametrize("start", [1, 8, 300])
@pytest.mark.parametrize(("floor", "each"), [(1, 0.1), (5, 3), (0, 0.001), (30, 1), (15, 0.2)])
def test_the_load_is_found_in_a_few_probes(start, floor, each):
    probes, clients = [], start
    while clients is not None and len(probes) < 8:
        probes.append(Probe(clients, 0, 0, floor + each * clients))
        clients = next_clients(probes, 20)
    most = min((20 - floor) / each, MAX_CLIENTS)
    within = [probe for probe in probes if probe.p99_ms <= 20]
    assert any(probe.clients >= 0.7 * most or probe.p99_ms > 17 for probe in within) if most > 0 else not within


def test_one_stall_is_told_from_a_tail_that_is_always_there():
    usual, late = [10_000_000] * 95, [40_000_000] * 5
    assert stalled(usual * 3 + late * 6 + usual * 3 + usual * 6)
    assert not stalled((usual + late) * 6)
    assert not stalled(usual * 6)


class SimulatedBench(Bench):
    """The real bench on a clock of its own. Its server takes `load` seconds to load a setting."""

    def __init__(self, monkeypatch, load, probe_of):
        self.now, self.probe_of = 0.0, probe_of
        for module in (loader, session, trials):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        remote, workload = SimpleNamespace(load=lambda *_: self.wait(load)), SimpleNamespace(model=SimpleNamespace())
        workload.model.name, current = "m", Variant("", "m", "", config=completed("max_batch_size: 64"))
        super().__init__(loader.Loader(remote, workload, [current], None, load), 20, 0.6)

    def wait(self, seconds):
        self.now += seconds

    async def _measure(self, clients, seconds, limit):
        self.wait(min(1.2 * seconds, limit))
        return self.probe_of(self.loader.loaded, clients, seconds) if 1.2 * seconds <= limit else None

    def tune(self, seconds):
        return session.tune(self, candidates("max_batch_size: 64", 2), 10, seconds, lambda trial: None)


def twice_as_fast(point, clients, seconds):
    """Any change doubles the rate, and a long probe sees a longer tail than a short one."""
    rate = 500 if point == space.CURRENT else 1000
    return Probe(clients, rate, 1, 1000 * clients / rate * (1.3 if seconds > 1 else 1))


@pytest.mark.parametrize("load", [0, 0.5, 3, 8, 14, 25])
def test_slow_loads_neither_overrun_the_time_nor_hide_a_faster_setting(monkeypatch, load):
    bench = SimulatedBench(monkeypatch, load, twice_as_fast)
    outcome = bench.tune(60)
    assert bench.now <= 60
    assert "That is 2.00 times the current config's 500" in verdict_of(outcome)
    assert outcome.winner.confirmed or load == 25


def fails_later(point, clients, seconds):
    if seconds > 1 and point != space.CURRENT:
        raise Error("out of memory")
    return twice_as_fast(point, clients, 0)


@pytest.mark.parametrize(
    ("probe_of", "reason"),
    [
        (fails_later, "reached 1,000/s, but then failed: out of memory"),
        (lambda p, n, s: Probe(n, 1000 if p != space.CURRENT and s < 1 else 500, 1, 19), "at first, but 500 inf"),
        (lambda p, n, s: Probe(n, 500, 1, 19) if p == space.CURRENT else Probe(n, 1000, 1, 30), "30 ms, which is over"),
        (lambda p, n, s: Probe(n, 500 if p == space.CURRENT else 510, 1, 19), "Nothing tried is more than 5% faster"),
    ],
)
def test_the_verdict_says_why_a_faster_row_did_not_win(monkeypatch, probe_of, reason):
    verdict = verdict_of(SimulatedBench(monkeypatch, 0, probe_of).tune(600))
    assert verdict.startswith("Keep the current config: 500 inferences/s") and reason in verdict
    assert ("Nothing tried" in verdict) == ("Nothing tried" in reason)


@pytest.fixture
def slow(tmp_path, monkeypatch):
    """A batch takes 100 ms whatever its size, so batching wins on any machine."""
    monkeypatch.chdir(tmp_path)
    folder = python_model(tmp_path / "models", "<slow>", f"max_batch_size: 4\n{ROW}", "x", "return reply(y=x)")
    script = folder / "1/model.py"
    script.write_text(script.read_text().replace("        responses =", "        time.sleep(0.1)\n        responses ="))
    config = folder / "config.pbtxt"
    config.write_bytes(b"# Ours.\r\n" + config.read_bytes().replace(b"\n", b"\r\n"))
    return config


FEW = ("--batch-sizes=64", "--delays=0", "--instances=1", "--time-budget=1s")


def test_the_change_is_shown_and_saved_only_on_request(run, slow, tmp_path):
    before = slow.read_bytes()
    result = run("tune", "<slow>", "--latency-budget=10s", *FEW)
    assert result.status == 0 and "+dynamic_batching { preferred_batch_size: [ 64 ] }" in result.out, result
    assert slow.read_bytes() == before
    report = (tmp_path / "<slow>-tuning.html").read_text()
    assert "Tuning &lt;slow&gt;" in report and "<slow>" not in report and '<circle class="winner"' in report

    assert run("tune", slow.parent, "--latency-budget=10s", *FEW, "--apply").status == 0
    assert load_config(slow.parent)["dynamic_batching"]["preferred_batch_size"] == [64]
    assert slow.read_bytes().startswith(b"# Ours.\r\n") and slow.read_bytes().endswith(b"}\r\n")


def test_a_budget_that_cannot_be_kept_changes_nothing(run, slow):
    before = slow.read_bytes()
    result = run("tune", "<slow>", "--latency-budget=50ms", *FEW, "--apply")
    assert result.status == 1 and "No setting keeps the p99 within 50 ms" in result.out
    assert slow.read_bytes() == before


def test_a_backlog_is_dropped_and_not_waited_for(slow, tmp_path_factory):
    flags = command.parser().parse_args(["<slow>", "--latency-budget=200ms"])
    with command.open_bench(slow.parent, slow, tmp_path_factory.mktemp("scratch"), flags) as bench:
        # One at a time, these clients' first requests alone would take 50 s.
        probe = bench.repeat(trials.Trial(space.CURRENT, 200), 500, math.inf)
        (statistics,) = bench.loader._remote.statistics("<slow>")
    assert probe.p99_ms > 200 and statistics["inference_count"] < 500


def test_rows_that_affect_each_other_are_never_joined(run, tmp_path):
    mixing = onnx_file(single(ACROSS_ROWS["centre"]))
    model = write_model(tmp_path / "models", "mixing", "max_batch_size: 4", mixing)
    result = run("tune", model, "--latency-budget=1s", "--batch-sizes=4", "--report", tmp_path / "report.html")
    assert "it does not batch dynamically" in result.err


def test_independent_rows_are_joined_though_the_file_has_no_shapes(run, tmp_path):
    config = "max_batch_size: 4" + tensors("input", "x") + tensors("output", "y__0")
    model = write_model(tmp_path / "models", "linear", config, scripted(torch.nn.Linear(2, 2)))
    flags = ("--latency-budget=1s", "--batch-sizes=4", "--trials=1", "--time-budget=10s")
    result = run("tune", model, *flags, "--report", tmp_path / "report.html")
    assert "Trying up to 1 of" in result.out, result


@pytest.mark.parametrize(
    ("default", "named", "joined"), [("centre.onnx", "model.onnx", True), ("model.onnx", "centre.onnx", False)]
)
def test_rows_are_judged_by_the_config_that_is_tuned(run, tmp_path, default, named, joined):
    config = 'backend: "onnxruntime" max_batch_size: 4 default_model_filename: "{}"'.format
    files = onnx_file(identity("FP32", [None, 4])) | {"1/centre.onnx": single(ACROSS_ROWS["centre"])}
    model = write_model(tmp_path / "models", "two", config(default), files | {"configs/own.pbtxt": config(named)})
    flags = ("--model-config-name=own", "--latency-budget=1s", "--batch-sizes=4", "--trials=1", "--time-budget=5s")
    result = run("tune", model, *flags, "--report", tmp_path / "report.html")
    assert "Trying up to 1 of" in result.out if joined else "it does not batch dynamically" in result.err, result


def test_what_the_model_writes_meanwhile_stays_out_of_its_folder(tmp_path, tmp_path_factory):
    body = "open(__file__ + '.log', 'a').write('seen'); return reply(y=x)"
    model = python_model(tmp_path / "models", "writer", f"max_batch_size: 8 {ROW}", "x", body)
    flags = command.parser().parse_args(["writer", "--latency-budget=1s"])
    with command.open_bench(model, model / "config.pbtxt", tmp_path_factory.mktemp("scratch"), flags) as bench:
        bench.repeat(trials.Trial(space.CURRENT, 200), 1, math.inf)
        (statistics,) = bench.loader._remote.statistics("writer")
    assert statistics["inference_count"] > 0
    assert [path.name for path in (model / "1").iterdir()] == ["model.py"]


def test_mistakes_are_named(run, repository):
    place = ("--model-repository", repository, "--report", repository / "report.html")
    assert "not a duration such as" in run("tune", "double", "--latency-budget=20", *place).err
    assert "did you mean 'double'?" in run("tune", "doubel", "--latency-budget=20ms", *place).err
    assert "tune its steps: double, animals" in run("tune", "pipeline", "--latency-budget=20ms", *place).err
