import json
import shutil
from pathlib import Path

import openai
import pytest
from stress.fuzz import aiming
from support import pretrained

from despina.testing import ServerProcess, write_model

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples" / "models"

TEXT = """
backend: "python"
input { name: "text_input" data_type: TYPE_STRING dims: 1 }
output { name: "text_output" data_type: TYPE_STRING dims: -1 }
"""
PARROT = f"""{TEXT}
model_transaction_policy {{ decoupled: true }}
input [
  {{ name: "stream" data_type: TYPE_BOOL dims: 1 }},
  {{ name: "sampling_parameters" data_type: TYPE_STRING dims: 1 }},
  {{ name: "return_logprobs" data_type: TYPE_BOOL dims: 1 }},
  {{ name: "prompt_token_ids" data_type: TYPE_INT32 dims: -1 optional: true }},
  {{ name: "image" data_type: TYPE_STRING dims: -1 optional: true }}
]
output [
  {{ name: "finish_reason" data_type: TYPE_STRING dims: -1 }},
  {{ name: "logprobs" data_type: TYPE_STRING dims: -1 }},
  {{ name: "prompt_logprobs" data_type: TYPE_STRING dims: 1 }},
  {{ name: "prompt_text" data_type: TYPE_STRING dims: 1 }},
  {{ name: "num_input_tokens" data_type: TYPE_UINT32 dims: 1 }},
  {{ name: "num_output_tokens" data_type: TYPE_UINT32 dims: -1 }}
]
"""
COUNTED = TEXT + 'max_batch_size: 4 input { name: "max_tokens" data_type: TYPE_INT8 dims: 1 optional: true }'

PLAIN = (
    "{% for it in messages %}{{ it.role }}: {{ it.content }}\n{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)
WITH_TOOLS = """{% if tools %}Use <tool_call> for {{ tools | tojson }}
{% endif %}
{% for it in messages %}
{% if it.content == 'no' %}{{ raise_exception('roles must alternate') }}{% endif %}
{% generation %}{{ it.role }}: {{ it.content }}{% endgeneration %}
{% for call in it.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}|
{% endfor %}{{ mood }}"""


def parameters(**values):
    return "".join(
        f'\nparameters {{ key: "{key}" value {{ string_value: {json.dumps(text)} }} }}' for key, text in values.items()
    )


MODELS = {
    "parrot": ("parrot", PARROT + parameters(chat_template=PLAIN)),
    "picky": ("parrot", PARROT + parameters(chat_template=PLAIN, sampling_options="max_tokens, add_special_tokens")),
    "hermes": ("parrot", PARROT + parameters(chat_template=WITH_TOOLS)),
    "mistral": ("parrot", PARROT + parameters(chat_template=WITH_TOOLS, tool_call_format="mistral")),
    "shout": ("shout", TEXT),
    "counted": ("shout", COUNTED + parameters(chat_template="{{ messages.__class__.__mro__[1].__subclasses__() }}")),
}


@pytest.fixture(scope="session")
def openai_server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("openai") / "models"
    shutil.copytree(EXAMPLES, repository)
    write_model(repository, "minilm", None, {"1/model.onnx": pretrained.minilm_onnx()})
    write_model(repository, "tokenizer", None, {"1/tokenizer.json": pretrained.minilm_tokenizer()})
    for name, (program, config) in MODELS.items():
        write_model(repository, name, config, {"1/model.py": HERE / "models" / f"{program}.py"})
    write_model(repository, "ranker", aiming.RANKER_CONFIG, {"1/model.py": aiming.RANKER})
    write_model(repository, "listener", aiming.LISTENER_CONFIG, {"1/model.py": aiming.LISTENER})
    with ServerProcess(repository) as server:
        yield server
        assert server.stop() == 0
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def api(openai_server):
    with openai.OpenAI(
        base_url=f"http://{openai_server.http}/v1", api_key="none", max_retries=0, timeout=120
    ) as client:
        yield client


@pytest.fixture
def refusal():
    """Makes a call that must be a 400, and returns its error."""

    def call(create, **fields):
        with pytest.raises(openai.BadRequestError) as caught:
            create(**fields)
        assert caught.value.body.keys() == {"message", "type", "param", "code"}
        assert caught.value.type == "invalid_request_error"
        return caught.value

    return call
