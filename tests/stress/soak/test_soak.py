"""A minute of the soak, and the proof that its checks can fail."""

import collections

import pytest
from stress.soak import programs
from stress.soak.ledger import Ledger
from stress.soak.models import all_models, python_model, stream_model
from stress.soak.run import Soak
from stress.soak.traffic import new_call

FLAWED = """
    def run(self, requests):
        answers = [answer(x_of(each) * SCALE) for each in requests]
        {}
        return answers
"""
LEAK = """if time.monotonic() > self.kept.get("due", 0):
            self.kept["due"] = time.monotonic() + 0.2
            self.kept[len(self.kept)] = np.ones(1_000_000), open(os.devnull)
            threading.Thread(target=threading.Event().wait, daemon=True).start()"""
FAIL = 'answers[0] = pb_utils.InferenceResponse(error=pb_utils.TritonError("for no reason"))'
ASK_TWICE = """for each in requests * 2:
            options = {"request_id": each.request_id(), "inputs": each.inputs(), "requested_output_names": ["y"]}
            pb_utils.InferenceRequest(model_name="sound", **options).exec()"""


@pytest.mark.timeout(1200)
def test_a_minute_of_mixed_traffic_and_faults(tmp_path):
    # The others move so many bytes that a minute is too short to tell a peak from a leak.
    soak = Soak(tmp_path, all_models(), neighbours=("crash", "raising"))
    assert soak.run(seconds=60, rounds=4, report=print) == {}
    ledger = soak.ledger
    assert ledger.answered.keys() == {model.name for model in soak.models if model.kind != "inner"}
    assert ledger.outcomes.keys() >= {"cancelled", "overloaded", "queue full", "frontend killed"}
    reloaded = {fault.target for fault in ledger.faults if fault.kind == "reload"}
    assert reloaded >= {"onnx", "python", "stream", "total", "isolated", "pytorch", "openvino"}
    assert {fault.kind for fault in ledger.faults} >= {"log stalled", "mount lost"}
    assert sum(fault.kind == "worker killed" for fault in ledger.faults) >= 8


def test_flawed_models_are_caught(tmp_path):
    models = [
        python_model("steady", FLAWED.format("time.sleep(0.004); answers.reverse()")),
        python_model("leaky", FLAWED.format(LEAK)),
        python_model("moody", FLAWED.format(FAIL)),
        python_model("eager", FLAWED.format(ASK_TWICE)),
        python_model("sound", programs.AFFINE),
        stream_model("short", programs.STREAM.replace("= range", "= staticmethod(lambda n: range(n - 1))")),
    ]
    found = Soak(tmp_path, models).run(seconds=10, rounds=3)
    culprits = {
        "crossed": "'steady'",
        "leaked megabytes": "leaky",
        "leaked threads": "leaky",
        "leaked descriptors": "leaky",
        "unexplained": "for no reason",
        "doubled": "'sound' ran request",
        "miscounted": "sound succeeded",
        "lost": "'short'",
    }
    assert found.keys() == culprits.keys(), found
    for kind, culprit in culprits.items():
        assert any(culprit in example for example in found[kind]), found[kind]


KILLED = "the worker of instance '{}_0_0' was killed by SIGKILL"


@pytest.mark.parametrize(
    ("fault", "seen", "finding"),
    [
        (("worker killed", "one_0_0"), {"errors": [KILLED.format("one")], "ends": 1}, None),
        (("worker killed", "one_0_1"), {"errors": [KILLED.format("one")], "ends": 1}, "unexplained"),
        (("worker killed", "two_0_0"), {"errors": [KILLED.format("two")], "ends": 1}, "unexplained"),
        (("overload",), {"errors": ["at its limit of --max-pending-requests"], "ends": 1}, None),
        (("overload",), {"errors": ["at its limit of --max-pending-requests"], "ends": 2}, "doubled"),
        (("reload", "one"), {"errors": ["at its limit of --max-pending-requests"], "ends": 1}, "unexplained"),
        (("frontend killed",), {"broken": "reset"}, None),
        (("overload",), {"broken": "reset"}, "unexplained"),
        (("frontend killed",), {}, "lost"),
    ],
)
def test_a_fault_explains_only_its_own_failures_and_only_while_it_lasts(fault, seen, finding):
    def judged():
        call = new_call(python_model("one", programs.AFFINE))
        vars(call).update(seen)
        ledger.findings = collections.defaultdict(list)
        ledger.judge(call, lambda edition: [call.x], cancelled=False, connected_since=call.sent)
        return list(ledger.findings)

    ledger = Ledger()
    with ledger.fault(*fault):
        assert judged() == ([finding] if finding else [])
    assert judged()
