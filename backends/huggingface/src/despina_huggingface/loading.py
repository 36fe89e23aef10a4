"""Chooses the fastest way to run a model that gives its library's answers, and loads it."""

import logging
from pathlib import Path

from despina.backend import Error, InvalidArgument
from despina_huggingface import agreement, graphs
from despina_huggingface.assembly import SENTENCE_TASKS, check_covered, recipe_of, sentence_task, text_task
from despina_huggingface.conversion import ConversionFailed, converted
from despina_huggingface.encoder import Encoder
from despina_huggingface.inspection import TEXT_TASKS, has_weights
from despina_huggingface.options import Options
from despina_huggingface.packages import installed, pytorch_modules, require
from despina_huggingface.recipe import NotCovered
from despina_huggingface.sentences import TokenizedSentences
from despina_huggingface.tasks.base import Task


def pytorch_has_gpu() -> bool:
    if not installed("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def concurrent_batches(options: Options, runtime: str, cores: int) -> int:
    """A batch on each core wastes less than all cores on each batch, but a lone request should not get just one."""
    if options.concurrent_batches:
        return options.concurrent_batches
    if options.task == "transcription" or options.gpu is not None:
        return 2  # A long recording must not stop all others, and a GPU should not wait for the host.
    return 1 if runtime == "pytorch" else max(min(cores, 2), cores // 4)


def load_task(options: Options, cores: int, cache: Path, logger: logging.Logger) -> Task:
    try:
        return _load(options, cores, cache, logger)
    except Error:
        raise
    except Exception as error:  # The libraries refuse a broken file with exceptions of every kind.
        reason = " ".join(str(error).split())[:1000]
        raise InvalidArgument(f"{options.folder} cannot be loaded: {type(error).__name__}: {reason}") from None


def _load(options: Options, cores: int, cache: Path, logger: logging.Logger) -> Task:
    has_original = has_weights(name for name in options.files if "/" not in name) or not any(
        name.endswith(".onnx") for name in options.files
    )
    reason = ""
    if options.task not in TEXT_TASKS or options.runtime == "pytorch":
        pass
    elif options.runtime == "auto" and has_original and not installed("onnxruntime"):
        reason = "onnxruntime is not installed"
    elif options.runtime != "auto" or not has_original or options.gpu is None or not pytorch_has_gpu():
        try:
            return _on_graph(options, cores, cache, logger)
        except (NotCovered, ConversionFailed) as error:
            reason = str(error)
        if options.runtime != "auto" or not has_original:
            runtime = "onnxruntime" if options.runtime == "auto" else options.runtime
            raise InvalidArgument(f"{options.folder} cannot run on {runtime}: {reason}")
    if not has_original:
        raise InvalidArgument(f"{options.folder} has only an ONNX file, which pytorch cannot run")
    require(f"{reason}, so the model" if reason else "the model", *pytorch_modules(options.task))
    task = _on_pytorch(options, cores, logger)
    logger.info("runs on pytorch%s", f", since {reason}" if reason else "")
    return task


def _on_graph(options: Options, cores: int, cache: Path, logger: logging.Logger) -> Task:
    runtime = "onnxruntime" if options.runtime == "auto" else options.runtime
    require(f"runtime {runtime}", *dict.fromkeys(("onnxruntime", runtime)))
    check_covered(options)
    batches = concurrent_batches(options, runtime, cores)
    with converted(options, cache, logger) as model:
        if runtime == "openvino":
            network = graphs.on_openvino(model.graph, options.task, options.precision, batches, cores)
        else:
            network = graphs.on_onnxruntime(model.graph, options.task, max(cores - batches + 1, 1), options.gpu)
    task = text_task(options, Encoder(model.tokenizer, network, runtime))
    task.can_batch = model.can_batch
    logger.info("runs on %s, from %s", runtime, model.origin)
    return task


def _on_pytorch(options: Options, cores: int, logger: logging.Logger) -> Task:
    from despina_huggingface import pytorch
    from despina_huggingface.library import load_tokenizer

    pytorch.limit_threads(cores)
    task: Task
    with pytorch.LOADING:
        if options.task == "image-classification":
            from despina_huggingface.tasks.images import ImageClassification

            return ImageClassification(options)
        if options.task == "transcription":
            from despina_huggingface.tasks.speech import Transcription

            return Transcription(options)
        if options.task in SENTENCE_TASKS:
            model = pytorch.load_sentence_model(options)
            task = _with_sentence_transformers(options, model, logger)
        else:
            model = pytorch.load_model(options)
            task = text_task(options, Encoder(load_tokenizer(options, None), pytorch.network_of(model), "pytorch"))
    task.can_batch = agreement.can_batch(task, options.task)
    pytorch.lower_precision(model, options)
    return task


def _with_sentence_transformers(options: Options, model: object, logger: logging.Logger) -> Task:
    from despina_huggingface.library import load_tokenizer
    from despina_huggingface.library_sentences import LibrarySentences
    from despina_huggingface.pytorch import forward_of

    try:
        recipe = recipe_of(options)
        assert recipe is not None
        tokenizer = load_tokenizer(options, recipe)
        forward = forward_of(model, tokenizer, options.task)
        task = sentence_task(options, TokenizedSentences(tokenizer, recipe, forward, "pytorch"))
        results = agreement.run_alone(task, agreement.sample_items(task, options.task))
        if agreement.difference(results, agreement.library_results(model, options.task)) > agreement.TOLERANCE:
            raise NotCovered("it gives other results without that")
    except NotCovered as reason:
        logger.info("Sentence Transformers also tokenizes for this model, since %s", reason)
        return sentence_task(options, LibrarySentences(model))
    return task
