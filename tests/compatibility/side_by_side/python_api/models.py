"""The repository that both servers are given, and the way to run code in it."""

import json

from support.python_models import DECOUPLED, PRELUDE, TENSORS, floats, post, source

from despina.testing import write_model

# Runs the code that it is sent, and answers with the value of the last step or with its exception. Code that sets
# `result` or raises is left to the server.
PROBE = """
import concurrent.futures, uuid
from . import relative
import sibling, in_model_folder

def configured(method, *arguments, scheduler="sequence_batching"):
    tensors = [dict(name="a", data_type="TYPE_FP32", dims=[1]), dict(name="blank", data_type="TYPE_INVALID", dims=[])]
    inputs = [dict(each, optional=False) for each in tensors] + [dict(tensors[0], name="o", optional=True)]
    config = pb.ModelConfig(json.dumps({
        "name": "m", "max_batch_size": 4, "input": inputs, "output": tensors, scheduler: {},
        "model_transaction_policy": {"decoupled": True},
    }))
    getattr(config, method)(*arguments)
    return config.as_dict()

def public(thing):
    return sorted(name for name in dir(thing) if not name.startswith("_"))

def wait(call):
    async def run():
        return await call()
    return concurrent.futures.ThreadPoolExecutor(1).submit(asyncio.run, run()).result()

def fresh():
    return "m" + uuid.uuid4().hex

FAMILIES = []  # On Triton a family must outlive its metrics.

def family(kind):
    FAMILIES.append(pb.MetricFamily(fresh(), "About", getattr(pb.MetricFamily, kind)))
    return FAMILIES[-1]

def metric(kind, **options):
    return family(kind).Metric(**{"labels": {}, **options})

def gauge(**options):
    return metric("GAUGE", **options)

def plain(value):
    # The servers have different releases of numpy, which print arrays differently.
    if isinstance(value, np.ndarray):
        return f"array({value.tolist()!r}, {value.dtype.name}, {value.shape})"
    if isinstance(value, tuple):
        return f"({', '.join(map(plain, value))})"
    return f"<{type(value).__name__}>" if " at 0x" in repr(value) else repr(value)

class TritonPythonModel:
    def initialize(self, args):
        self.args = args
        try:
            call("double").exec()
        except pb.TritonModelException as error:
            self.early_call = str(error)

    def execute(self, requests):
        names = dict(globals(), self=self, request=requests[0])
        *steps, last = values(requests[0], "CODE")[0].decode().split("; ")
        if last.startswith(("result =", "raise")):
            exec("; ".join([*steps, last]), names)
            return names["result"]
        try:
            exec("; ".join(steps), names)
            outcome = {"value": plain(eval(last, names))}
        except Exception as error:
            outcome = {"raises": type(error).__name__, "says": str(error)}
        return [answer(TEXT=np.array([json.dumps(outcome)], object))]
"""
PROBE_TENSORS = """
input { name: "CODE" data_type: TYPE_STRING dims: 1 }
input { name: "X" data_type: TYPE_FP32 dims: -1 optional: true }
output { name: "TEXT" data_type: TYPE_STRING dims: -1 }
output { name: "Y" data_type: TYPE_FP32 dims: -1 }
"""
DATATYPES = [
    "BOOL",
    "UINT8",
    "UINT16",
    "UINT32",
    "UINT64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "FP16",
    "FP32",
    "FP64",
    "STRING",
]

# Each model's config, and the body of its class.
MODELS = {
    "double": (
        TENSORS,
        """
        def execute(self, requests):
            return [answer(Y=2 * values(request), Z=values(request)) for request in requests]
        """,
    ),
    "refusing": (
        TENSORS,
        """
        def execute(self, requests):
            names = "UNKNOWN INTERNAL NOT_FOUND INVALID_ARG UNAVAILABLE UNSUPPORTED ALREADY_EXISTS CANCELLED".split()
            code = getattr(pb.TritonError, names[int(values(requests[0])[0])])
            return [pb.InferenceResponse(error=pb.TritonError("refused", code))]
        """,
    ),
    "telling": (
        TENSORS,
        """
        def execute(self, requests):
            facts = [requests[0].request_id(), json.loads(requests[0].parameters()), requests[0].timeout()]
            return [answer(Y=np.array([json.dumps(facts)], object))]
        """,
    ),
    "counting": (
        DECOUPLED,
        """
        def execute(self, requests):
            for request in requests:
                threading.Thread(target=self.count, args=(request.get_response_sender(), *values(request))).start()

        def count(self, sender, count, ending):
            buffer = np.zeros(1, np.float32)
            for buffer[0] in range(int(count)):
                sender.send(answer(Y=buffer))
            last = [None, answer(Y=-buffer), pb.InferenceResponse(error=pb.TritonError("gave up"))][int(ending)]
            sender.send(last, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        """,
    ),
    "misusing": (
        DECOUPLED,
        """
        def execute(self, requests):
            if values(requests[0])[0]:
                return [answer()]
            raise ValueError("broken")
        """,
    ),
    "meeting": (
        DECOUPLED,
        """
        waiting = 0

        async def execute(self, requests):
            self.waiting += 1
            while self.waiting % 2:
                await asyncio.sleep(0.01)
            requests[0].get_response_sender().send(answer(Y=values(requests[0])), flags=1)
        """,
    ),
    "gathering": (
        TENSORS,
        """
        async def execute(self, requests):
            both = await asyncio.gather(*(call("double", [x]).async_exec() for x in values(requests[0])))
            stream = await call("counting", [2, 0]).async_exec(decoupled=True)
            arrays = [tensor.as_numpy() for response in [*both, *stream] for tensor in response.output_tensors()]
            return [answer(Y=np.concatenate(arrays))]
        """,
    ),
    "waiting": (
        DECOUPLED,
        """
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            sender.send(answer(Y=values(requests[0])))
            while not (requests[0].is_cancelled() and sender.is_cancelled()):
                time.sleep(0.01)
            sender.send(flags=1)
            pb.Logger.log_warn("saw the cancellation")
        """,
    ),
    "iterating": (
        DECOUPLED + " sequence_batching { iterative_sequence: true }",
        """
        def execute(self, requests):
            request = requests[0]
            if request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self.left = int(values(request)[0])
            self.left -= 1
            if self.left:
                request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
            request.get_response_sender().send(answer(Y=np.float32([self.left])), flags=int(not self.left))
        """,
    ),
    "sequence": (
        TENSORS + " sequence_batching { max_sequence_idle_microseconds: 60000000 }",
        """
        def execute(self, requests):
            return [answer(Y=np.float32([request.correlation_id(), request.flags()])) for request in requests]
        """,
    ),
    "batching": (
        TENSORS + " max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }",
        """
        def execute(self, requests):
            return [answer(Y=values(request) + len(requests)) for request in requests]
        """,
    ),
    "completing": (
        "",
        """
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "X", "data_type": "TYPE_FP32", "dims": [-1], "optional": True})
            config.add_output({"name": "Y", "data_type": "TYPE_STRING", "dims": [2, 3]})
            config.set_max_batch_size(5)
            config.set_dynamic_batching()
            config.set_model_transaction_policy({"decoupled": True})
            return config

        def execute(self, requests): ...
        """,
    ),
    "types": (
        " ".join(
            f'{side} {{ name: "{name}" data_type: TYPE_{name} dims: 2 }}'
            for side in ("input", "output")
            for name in [*DATATYPES, "BF16"]
        ),
        """
        def execute(self, requests):
            def copy(tensor):
                if tensor.name() in ("BF16", "FP16", "INT8"):
                    return pb.Tensor.from_dlpack(tensor.name(), tensor.to_dlpack())
                assert tensor.as_numpy().dtype == pb.triton_string_to_numpy("TYPE_" + tensor.name())
                return pb.Tensor(tensor.name(), tensor.as_numpy()[::-1])
            return [pb.InferenceResponse([copy(tensor) for tensor in requests[0].inputs()])]
        """,
    ),
}
MEASURING = """
def initialize(self, args):
    Family = pb.MetricFamily
    kinds = {"calls": Family.COUNTER, "level": Family.GAUGE, "size": Family.HISTOGRAM}
    self.families = [Family(args["model_name"] + name, "About " + name, kind) for name, kind in kinds.items()]
    self.calls, self.level = (family.Metric(labels={"of": "test"}) for family in self.families[:2])
    self.size = self.families[2].Metric(labels={}, buckets=[1, 10])
    self.calls.increment(1)

def execute(self, requests):
    x = float(values(requests[0])[0])
    self.calls.increment(1)
    self.level.set(x)
    self.level.increment(-1)
    self.size.observe(x)
    return [answer(Y=np.float32([self.calls.value(), self.level.value()]))]

def finalize(self):
    del self.calls, self.level, self.size
"""
# These are loaded only on request.
SPARE = {
    "spare": "def execute(self, requests): ...\ndef finalize(self): pb.Logger.log_info('spare was finalized')",
    "bad_initialize": "def initialize(self, args): raise KeyError('weights')\ndef execute(self, requests): ...",
    "bad_syntax": "def execute(self, requests)",
    "bad_completion": "@staticmethod\ndef auto_complete_config(config): ...\ndef execute(self, requests): ...",
}
FLAGS = ("--model-control-mode=explicit", *(f"--load-model={name}" for name in (*MODELS, "probe")))


def write_repository(root):
    for name, (config, body) in (MODELS | {name: (TENSORS, body) for name, body in SPARE.items()}).items():
        write_model(root, name, f'backend: "python" {config}', {"1/model.py": source(body)})
    files = {path: f"NAME = {path!r}" for path in ("1/relative.py", "1/sibling.py", "1/late.py", "in_model_folder.py")}
    write_model(root, "probe", f'backend: "python" {PROBE_TENSORS}', files | {"1/model.py": PRELUDE + PROBE})
    return root


def send_code(server, code, **body):
    inputs = [{"name": "CODE", "datatype": "BYTES", "shape": [1], "data": [code]}, floats(1, 2)]
    return post(server, "models/probe/infer", inputs=inputs, **body)


def evaluate(server, code, **body):
    """The value's text, or the exception's type and first four words."""
    reply = send_code(server, code, **body)
    assert reply.status_code == 200, reply.text
    outcome = json.loads(reply.json()["outputs"][0]["data"][0])
    if "value" in outcome:
        return outcome["value"]
    # These are in the words of Python or of Triton's C++ bindings, and name private classes.
    if outcome["raises"] in ("TypeError", "AttributeError", "StopIteration"):
        return outcome["raises"]
    # A case that is misspelt would otherwise fail alike on both.
    assert outcome["raises"] not in ("NameError", "SyntaxError"), outcome
    return " ".join([f"{outcome['raises']}:", *outcome["says"].split()[:4]])
