"""Converts temperatures through the module `tritonserver`. Its argument is a repository that has `fahrenheit`."""

import sys

import numpy as np
import tritonserver

server = tritonserver.Server(
    model_repository=sys.argv[1],
    model_control_mode=tritonserver.ModelControlMode.EXPLICIT,
).start()
model = server.load("fahrenheit")
for response in model.infer(inputs={"celsius": np.float32([[20], [100]])}):
    print(*(f"{degrees:g}" for degrees in np.from_dlpack(response.outputs["fahrenheit"]).flat))
server.stop()
