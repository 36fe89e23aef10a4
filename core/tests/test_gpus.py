"""GPU discovery and metrics, with the real pynvml on a double of the driver's library."""

import subprocess
import sys

import pytest
from support.gpu_doubles.install import installed
from support.gpu_doubles.machine import Board, Machine

from despina.builtin.cuda.nvml import NvidiaGpu, discover_gpus, gpu_metrics

A, B, C = Board(0x17), Board(0x1A), Board(0xB1)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)


def found(machine):
    with installed(machine):
        gpus = discover_gpus()
    assert [gpu.index for gpu in gpus] == list(range(len(gpus)))
    return [gpu.uuid for gpu in gpus]


def test_no_driver_is_quiet_and_imports_nothing():
    script = """if True:
        import ctypes, sys
        from despina.builtin.cuda.nvml import discover_gpus, gpu_metrics
        def absent(name): raise OSError(name)
        ctypes.CDLL = absent
        print(discover_gpus(), gpu_metrics(()), "pynvml" in sys.modules)"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("() [] False\n", "")


def test_a_library_without_its_driver_is_quiet(caplog):
    assert found(Machine([])) == []
    assert not caplog.records


def test_gpus_are_described_in_bus_order_without_starting_cuda():
    machine = Machine([B, Board(0x17, unsupported={"mig", "energy"})])
    with installed(machine):
        assert discover_gpus() == (
            NvidiaGpu(0, A.uuid, "NVIDIA H100", "9.0"),
            NvidiaGpu(1, B.uuid, "NVIDIA H100", "9.0"),
        )
        assert discover_gpus() is discover_gpus()
    assert not machine.initialised


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2,1", [C, B]),
        (" 2 , 0", [C, A]),
        ("0,2,-1,1", [A, C]),
        ("1,3,0", [B]),
        ("1,1", []),
        (f"{C.uuid},{A.uuid}", [C, A]),
        ("GPU-b1,GPU-1a3", [C, B]),
        ("GPU-b1,GPU-1,GPU-17", [C]),
    ],
)
def test_cuda_visible_devices(monkeypatch, selection, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
    assert found(Machine([A, B, C])) == [board.uuid for board in expected]


def test_unlike_gpus_follow_the_drivers_ranking_unless_bus_order_is_asked_for(monkeypatch):
    slow = Board(1, "Tesla T4", (7, 5))
    assert found(Machine([slow, A], shown=[A, slow])) == [A.uuid, slow.uuid]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert found(Machine([slow, A], shown=[])) == [slow.uuid, A.uuid]


def partitioned():
    slices = [Board(number, "NVIDIA A100 MIG 1g.10gb", prefix="MIG", memory=10 << 30) for number in (0x41, 0x42)]
    return Machine([Board(1, "NVIDIA A100", (8, 0), slices), A], shown=slices[1:])


def test_a_mig_device_has_its_own_uuid_and_only_memory_metrics():
    machine = partitioned()
    with installed(machine):
        assert discover_gpus() == (NvidiaGpu(0, machine.shown[0].uuid, "NVIDIA A100 MIG 1g.10gb", "8.0"),)
        values = {each.name: each.value for each in gpu_metrics(discover_gpus())}
    assert values == {"nv_gpu_memory_total_bytes": 10 << 30, "nv_gpu_memory_used_bytes": 4096}


def test_hiding_every_gpu_is_quiet_with_mig_too(monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert found(partitioned()) == []
    assert not caplog.records


def test_a_lost_gpu_costs_only_itself(caplog):
    assert found(Machine([Board(1, lost=True), A], shown=[A])) == [A.uuid]
    assert "GPU 0 of nvidia-smi cannot be used: GPU is lost" in caplog.text


def test_a_driver_that_cannot_start_is_reported(caplog):
    assert found(Machine([Board(1, "Tesla T4"), A], shown=[])) == []
    assert "CUDA_ERROR_NO_DEVICE" in caplog.text


def test_metrics_are_read_at_each_scrape_in_tritons_units():
    full, limited = Board(1), Board(2, unsupported={"power", "energy"})
    with installed(Machine([full, limited])):
        gpus = discover_gpus()
        full.millijoules += 2500
        rows = [(name, kind, labels["gpu_uuid"], value) for name, kind, _, value, labels in gpu_metrics(gpus)]
        full.lost = True
        after_loss = {labels["gpu_uuid"] for *_, labels in gpu_metrics(gpus)}
    assert rows == [
        ("nv_gpu_utilization", "gauge", full.uuid, 0.25),
        ("nv_gpu_utilization", "gauge", limited.uuid, 0.25),
        ("nv_gpu_memory_total_bytes", "gauge", full.uuid, 1 << 30),
        ("nv_gpu_memory_total_bytes", "gauge", limited.uuid, 1 << 30),
        ("nv_gpu_memory_used_bytes", "gauge", full.uuid, 4096),
        ("nv_gpu_memory_used_bytes", "gauge", limited.uuid, 4096),
        ("nv_gpu_power_usage", "gauge", full.uuid, 71.5),
        ("nv_gpu_power_limit", "gauge", full.uuid, 700),
        ("nv_energy_consumption", "counter", full.uuid, 2.5),
    ]
    assert after_loss == {limited.uuid}
