"""A short, seeded run of each target under atheris. `make fuzz` is the long one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from stress.fuzz.run import TARGETS

RUNS = {"config_text": 600, "http2_frames": 600, "http_api": 1500, "grpc_api": 1500, "score_tables": 1000}
RUNS |= {"audio_files": 300, "huggingface_files": 1000, "huggingface_texts": 600, "kafka_properties": 500}
RUNS |= {"openai_forms": 1000, "openai_tool_calls": 1000, "predict_bodies": 1000, "sklearn_rows": 100}
RUNS |= {"image_files": 600}


@pytest.mark.parametrize("target", TARGETS)
def test_no_input_is_misread_or_makes_a_fault(target, tmp_path):
    runs = RUNS.get(target, 4000)
    command = [sys.executable, "-m", "stress.fuzz.run", target, f"--runs={runs}", "--seed=1", f"--folder={tmp_path}"]
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-8000:]
    report = json.loads(result.stdout.splitlines()[-1])
    assert report["runs"] == runs
    # A target whose inputs all fall on one side tests little.
    assert min(report["outcomes"]["accepted"], report["outcomes"]["refused"]) > runs / 50, report
