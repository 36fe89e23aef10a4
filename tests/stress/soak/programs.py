"""The `model.py` files. Each notes the requests that it runs in a journal, so that one that runs twice shows."""

_COMMON = """
import json, os, threading, time
import numpy as np
import triton_python_backend_utils as pb_utils

def x_of(request):
    return pb_utils.get_input_tensor_by_name(request, "x").as_numpy()

def answer(y):
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", y)])

class Base:
    def initialize(self, args):
        self.name = args["model_name"]
        self.journal = os.open(os.environ["SOAK_JOURNAL"], os.O_WRONLY | os.O_APPEND)
        self.kept = {}

    def execute(self, requests):
        os.write(self.journal, "".join(f"{self.name} {each.request_id()}\\n" for each in requests).encode())
        return self.run(requests)

class TritonPythonModel(Base):
"""

AFFINE = """
    def run(self, requests):
        time.sleep(0.004)
        return [answer(x_of(each) * SCALE + EDITION) for each in requests]
"""

HELD = """
    def run(self, requests):
        while os.path.exists(os.environ["SOAK_HOLD"]):
            time.sleep(0.01)
        return [answer(x_of(each) * SCALE) for each in requests]
"""

CALLER = """
    def run(self, requests):
        return [self.call(each) for each in requests]

    def call(self, request):
        options = {"request_id": request.request_id(), "inputs": request.inputs(), "requested_output_names": ["y"]}
        response = pb_utils.InferenceRequest(model_name="pipeline", **options).exec()
        if response.has_error():
            return pb_utils.InferenceResponse(error=response.error())
        return answer(response.output_tensors()[0].as_numpy() * SCALE)
"""

SPELLER = """
    def run(self, requests):
        return [self.call(each) for each in requests]

    def call(self, request):
        texts = [[" ".join(f"{at}:{value:.0f}" for at, value in enumerate(row)).encode()] for row in x_of(request)]
        inputs = [pb_utils.Tensor("text", np.array(texts, object))]
        options = {"inputs": inputs, "requested_output_names": ["embedding"]}
        response = pb_utils.InferenceRequest(model_name="encoder", request_id=request.request_id(), **options).exec()
        if response.has_error():
            return pb_utils.InferenceResponse(error=response.error())
        return answer(response.output_tensors()[0].as_numpy())
"""

TOTAL = """
    def run(self, requests):
        return [self.step(each) for each in requests]

    def step(self, request):
        key, flags = request.correlation_id(), request.flags()
        total = x_of(request) + (0 if flags & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START else self.kept[key])
        self.kept[key] = total
        if flags & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            del self.kept[key]
        return answer(total)
"""

STREAM = """
    def run(self, requests):
        for each in requests:
            count = json.loads(each.parameters())["count"]
            threading.Thread(target=self.send, args=(each.get_response_sender(), x_of(each), count)).start()

    def send(self, sender, x, count):
        for place in self.places(count):
            if sender.is_cancelled():
                break
            sender.send(answer(x + place))
            time.sleep(0.002 if count < 20 else 0)
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    places = range
"""


def program(body, scale, edition):
    return f"{_COMMON}{body}\nSCALE, EDITION = {scale}, {edition}\n"
