"""Puts a text task together from a tokenizer and a network."""

import dataclasses

from despina_huggingface.encoder import Encoder
from despina_huggingface.options import Options
from despina_huggingface.recipe import Recipe, read_head, read_recipe
from despina_huggingface.sentences import SentenceModel, TokenizedSentences, forward_with
from despina_huggingface.settings import Settings
from despina_huggingface.tasks.answers import QuestionAnswering
from despina_huggingface.tasks.base import Task
from despina_huggingface.tasks.classification import EncoderTask, TextClassification, ZeroShotClassification
from despina_huggingface.tasks.entities import TokenClassification
from despina_huggingface.tasks.similarity import Embedding, Rerank

_ENCODER_TASKS: dict[str, type[EncoderTask]] = {
    "text-classification": TextClassification,
    "zero-shot-classification": ZeroShotClassification,
    "token-classification": TokenClassification,
    "question-answering": QuestionAnswering,
}
SENTENCE_TASKS = ("embedding", "rerank")


def recipe_of(options: Options) -> Recipe | None:
    """None for a task of Transformers. Raises `NotCovered`."""
    return read_recipe(Settings.of_folder(options.folder), options.task) if options.task in SENTENCE_TASKS else None


def check_covered(options: Options) -> None:
    """Raise `NotCovered` unless all that the model does outside its network can be done without PyTorch."""
    if recipe_of(options) and options.task == "embedding":
        read_head(Settings.of_folder(options.folder), options.folder)


def sentence_task(options: Options, model: SentenceModel) -> Task:
    return Embedding(model) if options.task == "embedding" else Rerank(model)


def text_task(options: Options, encoder: Encoder) -> Task:
    settings = Settings.of_folder(options.folder)
    config = settings.object("config.json")
    if config.get("is_encoder_decoder") and isinstance(end_token := config.get("eos_token_id"), int):
        encoder = dataclasses.replace(encoder, end_token=end_token)
    if (recipe := recipe_of(options)) is None:
        return _ENCODER_TASKS[options.task](encoder, config)
    head = read_head(settings, options.folder) if options.task == "embedding" else None
    model = TokenizedSentences(encoder.tokenizer, recipe, forward_with(encoder, head), encoder.runtime)
    return sentence_task(options, model)
