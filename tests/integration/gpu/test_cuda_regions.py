"""`CudaRegion`, on memory that tritonclient allocated in another process."""

import base64
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.gpu_doubles.fixtures import HARDWARE, child_environment, on

from despina.base.cuda import libcuda
from despina.base.errors import InvalidArgument, Unsupported
from despina.builtin.shared_memory.cuda_region import CudaRegion

# A real allocation is rounded up, to 2 MiB at most.
SIZE = 2 << 20
CLIENT = f"""
import sys
import numpy as np
from tritonclient.utils import cuda_shared_memory as shm
region = shm.create_shared_memory_region("region", {SIZE}, 0)
shm.set_shared_memory_region(region, [np.arange(256, dtype=np.uint8)])
print(shm.get_raw_handle(region).decode(), flush=True)
for line in sys.stdin:
    print(shm.get_contents_as_numpy(region, np.uint8, [int(line)]).tobytes().hex(), flush=True)
"""


class Client:
    def __init__(self, process):
        self._process = process
        self.handle = base64.b64decode(process.stdout.readline())

    def sees(self, size):
        print(size, file=self._process.stdin, flush=True)
        return bytes.fromhex(self._process.stdout.readline())


@pytest.fixture(scope="module", params=HARDWARE)
def remote(request):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": child_environment(request.param)}
    with subprocess.Popen([sys.executable, "-c", CLIENT], text=True, **options) as process:
        yield request.param, Client(process)


@pytest.fixture
def client(remote):
    with on(remote[0]) as machine:
        yield remote[1]
        assert not machine or not (machine.blocks or machine.objects or machine.contexts)


def test_both_sides_see_each_others_bytes_from_any_thread(client):
    region = CudaRegion(client.handle, 0, 256)
    assert region.read(250, 6) == bytes(range(250, 256))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: region.write(2 * n, memoryview(bytes([n, n]))), range(8)))
        assert threads.submit(region.read, 256, 0).result() == b""
        threads.submit(region.close).result()
    assert client.sees(17) == bytes([*sorted([*range(8)] * 2), 16])
    region.close()
    with pytest.raises(InvalidArgument, match="has been unregistered"):
        region.read(0, 1)


@pytest.mark.parametrize(("offset", "size"), [(0, 17), (16, 1), (-1, 1), (0, -1), (1 << 64, 0)])
def test_nothing_outside_the_registered_size_is_reached(client, offset, size):
    region = CudaRegion(client.handle, 0, 16)
    with pytest.raises(InvalidArgument, match="do not fit a CUDA region of 16 bytes"):
        region.read(offset, size)
    if size >= 0:
        with pytest.raises(InvalidArgument, match="do not fit"):
            region.write(offset, bytes(size))
    region.close()


@pytest.mark.parametrize(
    ("handle", "device", "size", "message"),
    [
        (b"short", 0, 1, "raw_handle has 5 bytes"),
        (bytes(64), 0, 1, "failed to open CUDA IPC handle"),
        (None, 99, 1, "device_id is 99"),
        (None, -1, 1, "device_id is -1"),
        (None, 0, -1, "cannot be negative"),
        (None, 0, SIZE + 1, f"the CUDA allocation has {SIZE} bytes"),
    ],
)
def test_a_wrong_registration_is_refused(client, handle, device, size, message):
    with pytest.raises(InvalidArgument, match=message):
        CudaRegion(handle or client.handle, device, size)


def test_no_driver_is_one_sentence(monkeypatch):
    def absent(name):
        raise OSError(name)

    monkeypatch.setattr("ctypes.CDLL", absent)
    libcuda.driver.cache_clear()
    with pytest.raises(Unsupported, match=r"^CUDA shared memory is not available: this machine has no NVIDIA driver$"):
        CudaRegion(bytes(64), 0, 1)
