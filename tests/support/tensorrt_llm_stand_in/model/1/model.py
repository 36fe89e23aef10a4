"""Has the tensors and the habits of the Python model that TensorRT-LLM ships for Triton."""

import asyncio
import json
import os
import threading

import triton_python_backend_utils as pb_utils
from helpers import read_yaml, sampling_arguments, scalar, tensors
from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm._utils import global_mpi_rank
from tensorrt_llm.llmapi.llm_utils import update_llm_args_with_extra_dict

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def fail(request, message, code=pb_utils.TritonError.INTERNAL):
    """It takes the sender anew, and sends tensors beside the error."""
    response = pb_utils.InferenceResponse(output_tensors=[], error=pb_utils.TritonError(message, code))
    request.get_response_sender().send(response, flags=FINAL)


class TritonPythonModel:
    @classmethod
    def auto_complete_config(cls, config):
        settings = read_yaml()["triton_config"]
        config.set_max_batch_size(settings["max_batch_size"])
        config.set_model_transaction_policy({"decoupled": settings["decoupled"]})
        return config

    def initialize(self, args):
        config, arguments = json.loads(args["model_config"]), read_yaml()
        self.period = arguments.pop("triton_config").get("cancellation_check_period_ms", 100) / 1000
        self.decoupled = pb_utils.using_decoupled_model_transaction_policy(config)
        if shares := config["parameters"].get("gpu_device_ids"):
            number = int(args["model_instance_name"].rpartition("_")[2])
            os.environ["CUDA_VISIBLE_DEVICES"] = shares["string_value"].split(";")[number]
        if global_mpi_rank() > 0:
            pb_utils.Logger.log_info("This rank works for rank 0")
            threading.Event().wait()
        self.llm = LLM(**update_llm_args_with_extra_dict({}, arguments))
        self.running, self.lock, self.ended = {}, threading.Lock(), threading.Event()
        self.loop = asyncio.new_event_loop()
        self.threads = [threading.Thread(target=work) for work in (self.loop.run_forever, self.watch_for_cancellation)]
        for thread in self.threads:
            thread.start()

    def execute(self, requests):
        """Returns None even if the model is not decoupled."""
        for request in requests:
            if not scalar(request, "stop"):
                asyncio.run_coroutine_threadsafe(self.generate(request), self.loop)
            elif not request.request_id():
                fail(request, "A request id must be provided for request cancellation")
            else:
                self.abort(lambda other, stop=request: other.request_id() == stop.request_id())
                fail(request, "Request cancelled by client", pb_utils.TritonError.CANCELLED)

    async def generate(self, request):
        sender = request.get_response_sender()
        try:
            prompt, streaming = scalar(request, "text_input").decode(), bool(scalar(request, "streaming"))
            if streaming and not self.decoupled:
                raise pb_utils.TritonModelException("Streaming is only supported in decoupled mode.")
            results = self.llm.generate_async(
                prompt, SamplingParams(**sampling_arguments(request)), streaming=streaming
            )
        except Exception as error:
            return fail(request, str(error))
        with self.lock:
            self.running[request] = results
        async for result in results:
            with self.lock:
                if request in self.running:
                    response = pb_utils.InferenceResponse(tensors(request, prompt, result.outputs[0]))
                    sender.send(response, flags=FINAL if result.finished else 0)
                    if result.finished:
                        del self.running[request]
        return None

    def abort(self, chosen):
        with self.lock:
            for request in list(filter(chosen, self.running)):
                self.running.pop(request).abort()
                fail(request, "Request cancelled by client", pb_utils.TritonError.CANCELLED)

    def watch_for_cancellation(self):
        while not self.ended.wait(self.period):
            self.abort(lambda request: request.is_cancelled())

    def finalize(self):
        self.ended.set()
        self.loop.call_soon_threadsafe(self.loop.stop)
        for thread in self.threads:
            thread.join()
        self.llm.shutdown()
