"""Small generated models, with each module and setting that Sentence Transformers saves, against that library."""

import json
import re
import shutil
import string

import numpy as np
import pytest
import safetensors.torch
import sentence_transformers
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.modules.tokenizer import WhitespaceTokenizer

from despina.backend import InvalidArgument, Unavailable
from despina_huggingface import converter, inspection, loading, packages
from despina_huggingface.library_sentences import LibrarySentences

NUMBER = r"\d+\.\d+(?:e-\d+)?"
WIDTH, LIMIT = 8, 40
TEXTS = ["a cat", "The Dog ate it all", "", "to be or not to be " * 9, "  why? "]
WORDS = ["a", "cat", "dog", "ate", "to", "be", "or", "not", "the", "is", "room"]
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
PROMPTS = {"prompts": {"query": "ask: ", "document": "read this: ", "other": "x "}, "default_prompt_name": "other"}


def letters():
    """A cased tokenizer with a token for each letter."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_letters, ":", "?"]
    pieces += [f"##{letter}" for letter in string.ascii_letters]
    return transformers.BertTokenizer({piece: at for at, piece in enumerate(pieces)}, do_lower_case=False)


def save_bert(folder, kind=transformers.BertModel, seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.BertConfig(
        vocab_size=128, max_position_embeddings=LIMIT, initializer_range=0.5, **SIZES, **settings
    )
    kind(config).save_pretrained(folder)
    letters().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert"))


def transformer(bert, **settings):
    return modules.Transformer(str(bert), **settings)


def pooling(mode="mean", width=WIDTH, **settings):
    return modules.Pooling(width, pooling_mode=mode, **settings)


def words(**settings):
    return modules.WordEmbeddings(WhitespaceTokenizer(WORDS, stop_words=[]), torch.randn(len(WORDS), WIDTH), **settings)


def layer_norm():
    module = modules.LayerNorm(WIDTH)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


def static():
    tokenizer = tokenizers.Tokenizer.from_str(letters().backend_tokenizer.to_str())
    tokenizer.enable_truncation(LIMIT)
    return modules.StaticEmbedding(tokenizer, embedding_dim=WIDTH)


def router(bert):
    return modules.Router.for_query_document([static()], [transformer(bert), pooling()])


MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
# How each model runs, its modules, and the settings of the whole.
MODELS = {
    "cls": ("onnxruntime", lambda bert: [transformer(bert), pooling("cls")], {}),
    "cls after a prompt": (
        "onnxruntime",
        lambda bert: [transformer(bert), pooling("cls", include_prompt=False)],
        PROMPTS,
    ),
    "all modes": ("onnxruntime", lambda bert: [transformer(bert), pooling(MODES)], PROMPTS),
    "no prompt": ("onnxruntime", lambda bert: [transformer(bert), pooling(MODES, include_prompt=False)], PROMPTS),
    "long head": (
        "onnxruntime",
        lambda bert: [
            transformer(bert, max_seq_length=12, do_lower_case=True),
            pooling(),
            modules.Dense(WIDTH, WIDTH, use_residual=True),
            layer_norm(),
            modules.Dropout(0.5),
            modules.Dense(WIDTH, 6, bias=False, activation_function=torch.nn.ReLU(), use_residual=True),
            modules.Normalize(),
        ],
        {"truncate_dim": 4},
    ),
    "gelu": (
        "modules",
        lambda bert: [transformer(bert), pooling(include_prompt=False), modules.Dense(WIDTH, 3, True, torch.nn.GELU())],
        PROMPTS,
    ),
    "dense on tokens": (
        "modules",
        lambda bert: [transformer(bert), modules.Dense(WIDTH, WIDTH, module_input_name="token_embeddings"), pooling()],
        {},
    ),
    "layers": (
        "modules",
        lambda bert: [
            transformer(bert, config_kwargs={"output_hidden_states": True}),
            modules.WeightedLayerPooling(WIDTH, num_hidden_layers=2, layer_start=1),
            pooling(),
        ],
        {},
    ),
    "convolution": ("modules", lambda bert: [transformer(bert), modules.CNN(WIDTH, 2, [3, 5]), pooling(width=4)], {}),
    "lengths": ("library", lambda bert: [transformer(bert, query_length=6, document_length=9), pooling()], PROMPTS),
    "processing": (
        "library",
        lambda bert: [transformer(bert, processing_kwargs={"text": {"max_length": 7}}), pooling()],
        {},
    ),
    "pooler": (
        "library",
        lambda bert: [
            transformer(
                bert,
                modality_config={"text": {"method": "forward", "method_output_name": "pooler_output"}},
                module_output_name="sentence_embedding",
            )
        ],
        {},
    ),
    "static": ("library", lambda bert: [static(), modules.Normalize()], PROMPTS),
    "lstm": ("library", lambda bert: [words(max_seq_length=20), modules.LSTM(WIDTH, 3), pooling(width=6)], {}),
    "weights": (
        "library",
        lambda bert: [words(max_seq_length=20), modules.WordWeights(WORDS, {"cat": 3}), pooling()],
        {},
    ),
    "bag": ("library", lambda bert: [modules.BoW(WORDS)], {}),
    "router": ("library", lambda bert: [router(bert)], PROMPTS),
}


def saved(folder, parts, **settings):
    SentenceTransformer(modules=parts, device="cpu", **settings).save(str(folder), create_model_card=False)
    return folder


def way(loaded):
    if loaded.runtime != "pytorch":
        return loaded.runtime
    return "library" if isinstance(loaded.task.model, LibrarySentences) else "modules"


def assert_embeds(loaded, folder, texts=TEXTS, **arguments):
    library = SentenceTransformer(str(folder), device="cpu", **arguments)
    for parameters, encode in (
        ({}, library.encode),
        ({"prompt_name": "query"}, library.encode_query),
        ({"prompt_name": "document"}, library.encode_document),
        ({"prompt": "so "}, lambda text: library.encode(text, prompt="so ")),
        (
            {"dimensions": 2, "normalize": True},
            lambda text: library.encode(text, truncate_dim=2, normalize_embeddings=True),
        ),
    ):
        expected = np.array([encode(text) for text in texts])
        np.testing.assert_allclose(
            loaded(parameters, text=texts)["embedding"], expected, atol=2e-4, err_msg=str(parameters)
        )


@pytest.mark.parametrize("name", MODELS)
def test_an_embedding_is_the_librarys(name, bert, load, tmp_path):
    expected_way, make, settings = MODELS[name]
    torch.manual_seed(1)
    loaded = load(saved(tmp_path, make(bert), **settings))
    assert way(loaded) == expected_way
    assert loaded.task.can_batch
    # The library's LSTM refuses a text with no known word.
    assert_embeds(loaded, tmp_path, ["a cat", TEXTS[3]] if name == "lstm" else TEXTS)
    assert loaded(text=["a", TEXTS[3]])["truncated"].ravel().tolist() == [False, name != "bag"]


def test_every_module_of_the_library_has_a_model_here(bert):
    used = {type(module).__name__ for _, make, _ in MODELS.values() for module in make(bert)} | {"CLIPModel"}
    classes = {each for each in vars(modules).values() if isinstance(each, type)}
    assert {each.__name__ for each in classes} - used <= {"Module", "InputModule"}


def test_a_text_that_names_an_image_is_still_a_text(load, tmp_path):
    from PIL import Image

    pieces = [
        "<|startoftext|>",
        "<|endoftext|>",
        *string.ascii_lowercase,
        *(f"{c}</w>" for c in string.ascii_lowercase),
    ]
    tokenizer = transformers.CLIPTokenizer({piece: at for at, piece in enumerate(pieces)}, [], model_max_length=300)
    text = {**SIZES, "vocab_size": 64, "max_position_embeddings": 300, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.CLIPConfig(text_config=text, vision_config={**SIZES, "patch_size": 112}, projection_dim=4)
    transformers.CLIPModel(config).save_pretrained(tmp_path / "clip")
    transformers.CLIPProcessor(transformers.CLIPImageProcessorPil(), tokenizer).save_pretrained(tmp_path / "clip")
    folder = saved(tmp_path / "model", [modules.CLIPModel(str(tmp_path / "clip"))])
    Image.new("RGB", (9, 9)).save(path := str(tmp_path / "secret.png"))
    library, found = SentenceTransformer(str(folder)), load(folder)(text=["a cat", path])["embedding"]
    np.testing.assert_allclose(found, [library.encode("a cat"), library.encode({"text": path})], atol=1e-5)
    assert not np.allclose(found[1], library.encode(path), atol=1e-3)


def test_a_bare_encoder_and_the_old_form_of_the_settings(bert, load, tmp_path):
    assert_embeds(load(bert), bert)
    folder = saved(tmp_path, [transformer(bert), pooling()])
    old = {"word_embedding_dimension": WIDTH, "pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(old))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 9, "do_lower_case": true}')
    loaded = load(folder)
    assert (loaded.runtime, loaded.task.properties()["max_tokens"]) == ("onnxruntime", 9)
    assert_embeds(loaded, folder)


def test_a_decoder_with_padding_on_the_left_embeds_by_its_last_token(load, tmp_path):
    config = transformers.LlamaConfig(vocab_size=128, max_position_embeddings=LIMIT, initializer_range=0.5, **SIZES)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters().backend_tokenizer, pad_token="[PAD]", padding_side="left", truncation_side="left"
    )
    tokenizer.save_pretrained(tmp_path)
    assert_embeds(load(tmp_path, "embedding"), tmp_path, model_kwargs={"dtype": torch.float32})


@pytest.mark.parametrize(
    ("activation", "expected_way"),
    [(None, "onnxruntime"), (torch.nn.Tanh(), "onnxruntime"), (torch.nn.GELU(), "library")],
)
def test_a_score_is_the_librarys(activation, expected_way, load, tmp_path):
    base = save_bert(tmp_path / "base", transformers.BertForSequenceClassification, num_labels=1)
    folder = tmp_path / "model"
    library = CrossEncoder(str(base), activation_fn=activation, max_length=21, **PROMPTS)
    library.save(str(folder), create_model_card=False)
    pairs = [(query, document) for query in (TEXTS[0], TEXTS[3], TEXTS[3] + "x") for document in TEXTS]
    queries, documents = zip(*pairs, strict=True)
    loaded = load(folder)
    assert way(loaded) == expected_way
    for parameters, arguments in (
        ({}, {}),
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"activation": "sigmoid"}, {"activation_fn": torch.nn.Sigmoid()}),
    ):
        found = loaded(parameters, query=queries, document=documents)
        np.testing.assert_allclose(found["score"].ravel(), library.predict(pairs, **arguments), atol=1e-4)
    cut = loaded({"max_document_tokens": 3}, query=["a", "a"], document=["a cat", "a"])
    assert cut["score"][0] == pytest.approx(library.predict([("a", "a ca")]), abs=1e-4)
    assert cut["truncated"].ravel().tolist() == [True, False]
    with pytest.raises(InvalidArgument, match="row 1: the text has 122 tokens, and the model reads at most 21"):
        loaded({"truncate": False}, query=["a", "a"], document=["a", TEXTS[3]])


@pytest.mark.parametrize(
    ("runtime", "precision", "tolerance"),
    [("pytorch", "fp32", 1e-4), ("openvino", "fp32", 1e-4), ("onnxruntime", "int8", 0.1), ("pytorch", "bf16", 0.3)],
)
def test_each_runtime_and_precision(runtime, precision, tolerance, bert, load):
    loaded = load(bert, runtime=runtime, precision=precision)
    error = np.abs(loaded(text=TEXTS)["embedding"] - SentenceTransformer(str(bert)).encode(TEXTS)).max()
    assert loaded.runtime == runtime
    assert error < tolerance and (precision == "fp32" or error > 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 0.05)])
def test_on_a_gpu(precision, tolerance, bert, load):
    before = torch.cuda.memory_allocated()
    loaded = load(bert, runtime="auto" if precision == "fp32" else "pytorch", precision=precision, gpu=0)
    assert torch.cuda.memory_allocated() > before
    expected = SentenceTransformer(str(bert), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(loaded(text=TEXTS)["embedding"], expected, atol=tolerance)


def test_a_model_whose_results_depend_on_padding_runs_each_text_alone(load, tmp_path):
    transformers.ConvBertModel(
        transformers.ConvBertConfig(vocab_size=128, max_position_embeddings=LIMIT, initializer_range=0.5, **SIZES)
    ).save_pretrained(tmp_path)
    letters().save_pretrained(tmp_path)
    for runtime in ("auto", "pytorch"):
        loaded = load(tmp_path, runtime=runtime)
        assert not loaded.task.can_batch
        assert_embeds(loaded, tmp_path)


class HiddenStates(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.model = transformers.BertModel.from_pretrained(folder)

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def with_onnx(folder):
    """Puts an export of the model where Optimum would."""
    names, sample = ["input_ids", "attention_mask"], letters()(["a b c", "a"], padding=True, return_tensors="pt")
    (folder / "onnx").mkdir()
    torch.onnx.export(
        HiddenStates(folder).eval(),
        tuple(sample[name] for name in names),
        str(folder / "onnx/model.onnx"),
        input_names=names,
        output_names=["last_hidden_state"],
        dynamic_axes={name: {0: "rows", 1: "tokens"} for name in names},
        dynamo=False,
    )
    return folder


def without(monkeypatch, *absent):
    def installed(*modules):
        return set(modules).isdisjoint(absent)

    for module in (packages, inspection, loading, converter):
        monkeypatch.setattr(module, "installed", installed)


@pytest.mark.filterwarnings("ignore")
def test_a_models_own_onnx_file_is_used_unless_it_is_stale(bert, load, tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "test")
    good = with_onnx(shutil.copytree(bert, tmp_path / "good"))
    stale = shutil.copytree(good, tmp_path / "stale")
    save_bert(stale, seed=1)
    assert_embeds(load(good), good)
    assert "from onnx/model.onnx, which agrees with the original" in caplog.text
    assert_embeds(load(stale), stale)
    assert "onnx/model.onnx cannot be used (its results differ from the original's" in caplog.text

    without(monkeypatch, "torch")
    assert_embeds(load(good, runtime="onnxruntime"), good)
    assert "from onnx/model.onnx, which has the weights of model.safetensors" in caplog.text
    with pytest.raises(InvalidArgument, match="it does not have the weights"):
        load(stale, runtime="onnxruntime")
    with pytest.raises(Unavailable, match=r"^it needs torch; run: pip install torch$"):
        load(bert)


@pytest.mark.parametrize(
    ("kind", "task", "inputs"),
    [
        ("SequenceClassification", "text-classification", {"text": TEXTS[:3], "text_pair": TEXTS[:3]}),
        ("SequenceClassification", "zero-shot-classification", {"text": TEXTS, "labels": [["a", "to be"]] * 5}),
        ("TokenClassification", "token-classification", {"text": TEXTS}),
        ("QuestionAnswering", "question-answering", {"question": ["why?"] * 2, "context": TEXTS[::3]}),
    ],
)
def test_an_export_answers_as_pytorch_does(kind, task, inputs, load, tmp_path):
    def split(outputs):
        """Into their text and their scores, since some outputs are JSON."""
        text = str({name: tensor.tolist() for name, tensor in outputs.items()})
        return re.sub(NUMBER, "", text), [float(number) for number in re.findall(NUMBER, text)]

    save_bert(tmp_path, getattr(transformers, f"BertFor{kind}"))
    exported, original = (load(tmp_path, task, runtime=runtime) for runtime in ("onnxruntime", "pytorch"))
    (words, numbers), expected = split(exported(**inputs)), split(original(**inputs))
    assert (words, numbers) == (expected[0], pytest.approx(expected[1], abs=1e-4))


def test_a_classifier_that_reads_every_token_is_exported_whole(load, tmp_path, caplog):
    caplog.set_level("INFO", "test")
    load(save_bert(tmp_path / "first", transformers.BertForSequenceClassification))
    assert "from an export that ends with only the first token, which agrees" in caplog.text
    config = transformers.OpenAIGPTConfig(
        vocab_size=128, n_positions=LIMIT, n_embd=8, n_layer=2, n_head=2, pad_token_id=0
    )
    transformers.OpenAIGPTForSequenceClassification(config).save_pretrained(tmp_path / "last")
    letters().save_pretrained(tmp_path / "last")
    found = load(tmp_path / "last")(text=TEXTS[:2])["scores"]
    assert "an export that ends with only the first token cannot be used" in caplog.text
    expected = transformers.pipeline("text-classification", str(tmp_path / "last"), top_k=None)(TEXTS[:2])
    np.testing.assert_allclose(found.max(1), [each[0]["score"] for each in expected], atol=1e-5)


def test_a_damaged_cache_is_filled_again(bert, load, cache):
    expected = load(bert)(text=TEXTS)["embedding"]
    for name in ("weights.bin", "report.json"):
        for file in cache.glob(f"huggingface/v1/*/{name}"):
            file.unlink()
            file.touch()
        np.testing.assert_array_equal(load(bert)(text=TEXTS)["embedding"], expected)


def test_an_end_token_in_one_text_does_not_change_anothers_scores(load, tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    transformers.RobertaTokenizer(
        {piece: at for at, piece in enumerate(pieces)}, [], model_max_length=128
    ).save_pretrained(tmp_path)
    sizes = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    config = transformers.BartConfig(
        vocab_size=len(pieces), d_model=16, max_position_embeddings=128, init_std=0.4, **sizes
    )
    torch.manual_seed(0)
    transformers.BartForSequenceClassification(config).save_pretrained(tmp_path)
    model, texts = load(tmp_path, "text-classification"), ["A plain text.", "Was <s>10</s> <s>9</s>"]
    assert model.runtime == "onnxruntime" and model.task.can_batch
    alone = [model(text=[text])["scores"][0] for text in texts]
    np.testing.assert_allclose(model(text=texts)["scores"], alone, atol=1e-5)


@pytest.mark.parametrize("pickled", [False, True])
def test_a_model_that_lacks_weights_is_refused(load, tmp_path, pickled):
    config = json.loads((save_bert(tmp_path) / "config.json").read_text())
    if pickled:
        torch.save(safetensors.torch.load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    for task, change in {
        "rerank": {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "x"}},
        "token-classification": {"architectures": ["BertForTokenClassification"]},
        "embedding": {"num_hidden_layers": 3},
    }.items():
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(InvalidArgument, match=r"lacks \d+ of the model's weights"):
            load(tmp_path, task)


def test_a_models_own_code_runs_only_if_it_is_trusted(bert, load, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = saved(tmp_path / "model", [transformer(bert), pooling(), modules.Normalize()])
    (folder / "own.py").write_text(
        f"from {sentence_transformers.__name__}.sentence_transformer.modules import Normalize\n"
        "class Double(Normalize):\n"
        "    def forward(self, features):\n"
        "        return {'sentence_embedding': 2 * super().forward(features)['sentence_embedding']}\n"
    )
    listed = json.loads((folder / "modules.json").read_text())
    listed[2]["type"] = "own.Double"
    (folder / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(InvalidArgument, match=r"the module own\.Double.*trust-remote-code=true"):
        load(folder)
    assert np.linalg.norm(load(folder, trust_remote_code=True)(text=["a"])["embedding"]) == pytest.approx(2)
