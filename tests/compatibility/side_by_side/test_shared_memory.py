"""Clients' regions. CUDA regions are compared as far as a machine without a GPU allows."""

import base64
from multiprocessing.shared_memory import SharedMemory

import pytest
from compatibility.side_by_side import differences as known
from compatibility.side_by_side.asking import Asking, Call, get, infer, infer_call, output, post, tensor
from compatibility.side_by_side.models import A, B, packed

SYSTEM, CUDA = "/v2/systemsharedmemory", "/v2/cudasharedmemory"
INVALID = "INVALID_ARGUMENT"


@pytest.fixture
def memory(servers):
    block = SharedMemory(create=True, size=16384)
    yield block
    for server in servers:
        post(f"{SYSTEM}/unregister")(server)
    block.close()
    block.unlink()


def register(name, **members):
    return post(f"{SYSTEM}/region/{name}/register", members)


def place(size=16, offset=0, region="r"):
    return {"shared_memory_region": region, "shared_memory_byte_size": size, "shared_memory_offset": offset}


def test_registering_over_http(both, memory):
    key = f"/{memory.name}"
    both(get(f"{SYSTEM}/status"), 200)
    both(register("r", key=key, byte_size=16385), 400)
    both(register("r", key=key, offset=16382, byte_size=4), 400)
    both(register("r", key=key + "_absent", byte_size=4), 400, known.MISTAKE)
    both(register("r", key=key), 400, known.worded("Shared memory register request has no", known.UNPARSABLE))
    both(register("r", byte_size=4), 400, known.worded("Shared memory register request has no", known.UNPARSABLE))
    both(register("r", key=key, byte_size=-1), 400, known.mistake(known.WRONG_JSON, known.UNPARSABLE))
    both(register("r", key=key, byte_size=0), 400, known.worded("failed to register", "a shared memory region needs"))
    both(register("r", key=key, offset=4096, byte_size=64), 200)
    both(register("r", key=key, byte_size=64), 400)
    both(get(f"{SYSTEM}/status"), 200)
    both(get(f"{SYSTEM}/region/r/status"), 200)
    both(get(f"{SYSTEM}/region/other/status"), 404)
    both(post(f"{SYSTEM}/region/other/unregister"), 200)
    both(post(f"{CUDA}/unregister"), 200)
    both(get(f"{CUDA}/region/r/status"), 404, known.worded("The region named", "Unable to find CUDA"))
    both(register("twin", key=key, byte_size=64), 200, known.SECOND_REGION)
    both(post(f"{SYSTEM}/region/twin/unregister"), 200)
    both(post(f"{SYSTEM}/region/r/unregister"), 200)
    both(register("odd", key=key, offset=100, byte_size=64), 200, known.ODD_OFFSET)
    both(post(f"{SYSTEM}/unregister"), 200)
    both(get(f"{SYSTEM}/status"), 200)


def test_registering_over_grpc(both, memory):
    key = f"/{memory.name}"
    both(Call("SystemSharedMemoryRegister", name="r", key=key, byte_size=16385), INVALID)
    both(Call("SystemSharedMemoryRegister", name="r", key=key + "_absent", byte_size=4), INVALID, known.MISTAKE)
    both(Call("SystemSharedMemoryRegister", name="r", key=key, offset=4096, byte_size=64), "OK")
    both(Call("SystemSharedMemoryRegister", name="r", key=key, byte_size=64), "ALREADY_EXISTS")
    both(Call("SystemSharedMemoryStatus"), "OK")
    both(Call("SystemSharedMemoryStatus", name="r"), "OK")
    both(Call("SystemSharedMemoryStatus", name="other"), "NOT_FOUND")
    both(Call("SystemSharedMemoryUnregister", name="other"), "OK")
    both(Call("SystemSharedMemoryUnregister"), "OK")
    both(Call("SystemSharedMemoryStatus"), "OK")


def test_cuda_regions(both):
    both(get(f"{CUDA}/status"), 200)
    both(post(f"{CUDA}/region/r/unregister"), 200)
    both(
        post(f"{CUDA}/region/r/register", {"device_id": 0, "byte_size": 4}),
        400,
        known.worded("Shared memory register request has no", known.UNPARSABLE),
    )
    short = {"raw_handle": {"b64": base64.b64encode(bytes(8)).decode()}, "device_id": 0, "byte_size": 4}
    both(post(f"{CUDA}/region/r/register", short), 501, known.NO_DRIVER)
    both(Call("CudaSharedMemoryStatus"), "OK")
    both(Call("CudaSharedMemoryStatus", name="r"), "NOT_FOUND")
    both(
        Call("CudaSharedMemoryRegister", name="r", raw_handle=bytes(64), device_id=99, byte_size=4),
        "UNIMPLEMENTED",
        known.NO_DRIVER,
    )
    both(Call("CudaSharedMemoryUnregister"), "OK")


@pytest.mark.parametrize(
    ("ask", "fine", "refused", "absent"), [(infer, 200, 400, 404), (infer_call, "OK", INVALID, "NOT_FOUND")]
)
def test_tensors_in_regions(both, memory, ask, fine, refused, absent):
    def placed(**parameters):
        return tensor("B", "INT32", [1, 4], **parameters)

    def with_memory(request):
        def asked(server):
            memory.buf[:64] = bytes(16) + packed("INT32", B["data"]) + bytes(32)
            return request(server) | {"memory": bytes(memory.buf[:64])}

        return Asking(request, asked)

    both(register("r", key=f"/{memory.name}", byte_size=64), 200)
    both(with_memory(ask("add", A, placed(**place(offset=16)))), fine)
    outputs = [output("DIFFERENCE"), output("SUM", **place(size=32, offset=32))]
    answer = both(with_memory(ask("add", A, placed(**place(offset=16)), outputs=outputs)), fine)
    assert answer["memory"][32:48] == packed("INT32", [11, 22, 33, 44])
    both(with_memory(ask("text", tensor("X", "BYTES", [1, 1], ["é"]), outputs=[output("X", **place())])), fine)
    both(ask("add", A, placed(**place(region="other"))), absent)
    both(ask("add", A, B, outputs=[output("SUM", **place(region="other"))]), absent)
    both(ask("add", A, placed(**place(offset=56))), refused)
    both(ask("add", A, placed(**place(size=12))), refused)
    words = "Invalid offset + byte size" if ask is infer else "'shared_memory_byte_size' must be"
    both(ask("add", A, placed(shared_memory_region="r")), refused, known.worded(words, "'B' needs a region's name"))
    both(ask("add", A, B | {"parameters": place()}), refused)
    both(ask("add", A, B, outputs=[output("SUM", **place(size=8))]), refused, known.MISTAKE)
    both(
        ask("add", A, B, outputs=[output("SUM", classification=1, **place())]),
        refused,
        known.worded("Output can't" if ask is infer else "output can't", "output 'SUM' can't"),
    )


def test_a_region_with_an_offset(both, memory):
    """The region is long enough to hold the place where Triton writes."""
    request = infer("add", A, B, outputs=[output("SUM", **place(offset=32))])

    def ask(server):
        memory.buf[:] = bytes(memory.size)
        return request(server) | {"written": bytes(memory.buf).find(packed("INT32", [11, 22, 33, 44]))}

    both(register("r", key=f"/{memory.name}", offset=4096, byte_size=8192), 200)
    both(Asking(request, ask), 200, known.DOUBLED_OFFSET)
