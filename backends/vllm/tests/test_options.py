"""`model.json` against the installed vLLM's real arguments, and placement. No engine starts."""

import json
import logging
import re
from types import SimpleNamespace

import pytest
from support import llm

from despina.backend import ConfigError, InvalidArgument
from despina_vllm import files, hub, options, placement, rope


@pytest.fixture
def read(tmp_path):
    context = SimpleNamespace(name="m", path=tmp_path, file=tmp_path / "model.json", logger=logging.getLogger("test"))
    return lambda **written: options.engine_arguments({"model": "org/name", **written}, context)


def test_text_becomes_the_type_that_vllm_needs(read):
    arguments = read(
        enforce_eager="false", gpu_memory_utilization="0.5", max_model_len="auto", seed=None, max_num_seqs=4.0
    )
    assert repr(arguments.max_num_seqs) == "4"
    assert (arguments.enforce_eager, arguments.gpu_memory_utilization, arguments.max_model_len) == (False, 0.5, -1)


def test_old_options_merge_into_new_ones(read):
    arguments = read(
        guided_decoding_backend="guidance",
        structured_outputs_config={"disable_any_whitespace": True},
        speculative_model="draft",
        num_speculative_tokens=3,
        rope_theta=5,
        worker_use_ray=True,
        disable_log_requests=False,
    )
    structured = arguments.structured_outputs_config
    assert (structured.backend, structured.disable_any_whitespace) == ("guidance", True)
    assert arguments.speculative_config == {"model": "draft", "num_speculative_tokens": 3}
    assert (arguments.hf_overrides, arguments.distributed_executor_backend) == ({"rope_theta": 5}, "ray")
    assert arguments.enable_log_requests


def test_every_option_called_old_is_gone_from_vllm():
    assert not (options._DROPPED | options._RENAMED.keys()) & options._FIELDS.keys()


def test_every_new_option_that_an_old_one_becomes_is_in_vllm():
    samples = {"task": "embed", "disable_mm_preprocessor_cache": True, "worker_use_ray": True}
    made = {name for key, translate in options._RENAMED.items() for name in translate(samples.get(key, False))}
    assert made - options._FIELDS.keys() == set()


def test_a_model_may_lie_beside_its_file(read, tmp_path):
    (tmp_path / "weights").mkdir()
    assert read(model="weights").model == str(tmp_path / "weights")
    assert read().model == "org/name"
    assert read(resolve_model_relative_to_config_file=True).model == str(tmp_path / "org/name")
    assert read(resolve_model_relative_to_config_file="false").model == "org/name"


def test_the_versions_own_weights_come_before_a_folder_of_that_name_elsewhere(read, tmp_path, monkeypatch):
    for folder in ("weights", "elsewhere/weights", "elsewhere/shared"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert (read(model="weights").model, read(model="shared").model) == (str(tmp_path / "weights"), "shared")


def test_an_absolute_path_into_the_models_folder_means_its_private_copy(tmp_path):
    version = tmp_path / "copy/srv/models/m/1"
    assert files.locate("/srv/models/m/1/weights", version) == str(version / "weights")
    assert files.locate("/other/models/m/1/weights", version) == "/other/models/m/1/weights"


YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"rope_theta": 7e5}, {"rope_type": "default", "rope_theta": 7e5}),
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 3e5}),
        ({"hf_overrides": {"rope_scaling": YARN}, "rope_theta": 7e5}, YARN | {"rope_theta": 7e5}),
    ],
)
def test_old_rotary_options_change_what_they_name_and_no_more(read, tmp_path, written, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "rope_theta": 3e5}))
    rope.merge_overrides(arguments := read(model=str(tmp_path), **written))
    assert rope.get_config(tmp_path, False, hf_overrides_kw=arguments.hf_overrides).rope_parameters == expected


def test_a_model_on_the_hub_is_held_at_a_commit(tmp_path):
    written = {"model": llm.SMOLLM["repo_id"]}
    commit = hub.current_commit(written, tmp_path)
    assert re.fullmatch("[0-9a-f]{40}", commit)
    assert hub.hold(written, commit) == written | {"revision": commit}
    assert hub.hold(written | {"tokenizer": "org/other"}, commit)["tokenizer_revision"] == "main"
    assert hub.current_commit({"model": str(tmp_path)}, tmp_path) is None


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ({"max_model_length": 5}, "unknown option 'max_model_length'; did you mean 'max_model_len'"),
        ({"enforce_eager": "perhaps"}, "option 'enforce_eager' is 'perhaps'"),
        ({"task": "genrate"}, "option 'task' cannot be 'genrate'"),
        ({"disable_log_requests": []}, "option 'disable_log_requests' cannot be"),
    ],
)
def test_a_bad_option_is_named(read, written, words):
    with pytest.raises(InvalidArgument, match=words):
        read(**written)


def test_an_instance_sees_only_its_gpu():
    assert placement.visible_device(1, {}) == "1"
    assert placement.visible_device(1, {"CUDA_VISIBLE_DEVICES": "4, GPU-8f6e"}) == "GPU-8f6e"


def test_one_gpu_cannot_hold_two_shards():
    config = {"name": "m", "instance_group": [{"kind": "KIND_GPU", "gpus": [0]}]}
    placement.place(config, {"tensor_parallel_size": 1})
    with pytest.raises(ConfigError, match=r"asks for 4 .* use KIND_MODEL"):
        placement.place(config, {"tensor_parallel_size": "2", "pipeline_parallel_size": 2.0})
