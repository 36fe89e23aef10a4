"""Speech to text, by the pipeline of Transformers, for Whisper and for CTC models such as wav2vec 2.0."""

import copy
import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from despina.backend import Array, Cancelled, InvalidArgument, quote, suggest
from despina_huggingface import pytorch
from despina_huggingface.audio import Recording
from despina_huggingface.batching import Item
from despina_huggingface.library import loading_arguments, transformers
from despina_huggingface.options import Options
from despina_huggingface.settings import Settings
from despina_huggingface.tasks import base
from despina_huggingface.tasks.base import Task, Tensors, Work

_WINDOW_SECONDS = 30
"""What Whisper hears at once. A CTC model gets longer recordings in overlapping pieces of this length too."""
_SHORTEST_SECONDS = 0.1
"""Shorter recordings are filled up with silence, since a convolution needs some samples."""


@dataclass
class _Transcript:
    """What has been heard of one recording so far."""

    recording: Recording
    parameters: dict[str, Any]
    language: str
    texts: list[str] = field(default_factory=list)
    segments: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0


class Transcription(Task):
    reads_text = False

    def __init__(self, options: Options) -> None:
        self._is_whisper = Settings.of_folder(options.folder).object("config.json").get("model_type") == "whisper"
        self._model = pytorch.load_model(
            options, "AutoModelForSpeechSeq2Seq" if self._is_whisper else "AutoModelForCTC"
        )
        pytorch.lower_precision(self._model, options)
        auto: Any = transformers
        self._tokenizer = auto.AutoTokenizer.from_pretrained(options.folder, **loading_arguments(options))
        self._extractor = auto.AutoFeatureExtractor.from_pretrained(options.folder, **loading_arguments(options))
        self._max_seconds = options.max_audio_seconds
        self._own = threading.local()
        self._languages: dict[str, str] = {}
        """Whisper's name for each code and name of a language that the model knows."""
        if self._is_whisper:
            from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

            self._is_multilingual = getattr(self._model.generation_config, "is_multilingual", True)
            tokens = getattr(self._model.generation_config, "lang_to_id", {}) if self._is_multilingual else ["<|en|>"]
            codes = {code: code for code in LANGUAGES} | TO_LANGUAGE_CODE
            self._languages = {word: LANGUAGES[code] for word, code in codes.items() if f"<|{code}|>" in tokens}

    def split(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Work:
        chosen = base.read_parameters(
            parameters, language="", prompt="", temperature=0.0, translate=False, timestamps=("none", "segment", "word")
        )
        self._check(chosen)
        language = self._languages.get(chosen["language"].lower(), "")
        if self._is_whisper and not self._is_multilingual:
            language = "english"
        rate = self._extractor.sampling_rate
        recordings = [Recording(data, rate, self._max_seconds) for data in inputs["audio"].flat]
        transcripts = [_Transcript(recording, chosen, language) for recording in recordings]
        items = [Item(1, transcript, row) for row, transcript in enumerate(transcripts)]

        def finish() -> dict[str, Array]:
            return {
                "text": base.text_column([" ".join(filter(None, each.texts)) for each in transcripts]),
                "language": base.text_column([each.language for each in transcripts]),
                "duration": base.column([each.seconds for each in transcripts], np.float32),
                "segments": base.json_column([each.segments for each in transcripts]),
            }

        return Work(base.count_rows(inputs), items, finish)

    def _check(self, chosen: dict[str, Any]) -> None:
        if not self._is_whisper:
            if names := [name for name in ("language", "prompt", "temperature", "translate") if chosen[name]]:
                raise InvalidArgument(f"parameter '{names[0]}' is for Whisper, and this is a CTC model")
            return
        if not 0 <= chosen["temperature"] <= 1:
            raise InvalidArgument(f"parameter 'temperature' is {chosen['temperature']} but must be from 0 to 1")
        if (language := chosen["language"].lower()) and language not in self._languages:
            hint = suggest(language, self._languages) or "; give a code such as 'en'"
            raise InvalidArgument(f"the model does not know the language {quote(language)}{hint}")
        if chosen["translate"] and not self._is_multilingual:
            raise InvalidArgument("the model knows only English, and cannot translate")
        if chosen["timestamps"] == "word" and not hasattr(self._model.generation_config, "alignment_heads"):
            raise InvalidArgument("the model has no alignment_heads in its generation config, so it cannot time words")

    def run(self, items: Sequence[Item]) -> list[Any]:
        """One part of each recording, so that a long one does not keep a thread from the others."""
        for item in items:
            self._own.item = item
            try:
                self._transcribe_part(item.data)
            finally:
                self._own.item = None
        return [None if item.data.recording.ended else base.UNFINISHED for item in items]

    def _pipeline(self) -> Any:
        """This thread's own, since generating changes a model's settings. The weights are shared."""
        if not hasattr(self._own, "pipeline"):
            tensors = itertools.chain(self._model.parameters(), self._model.buffers())
            model = copy.deepcopy(self._model, {id(tensor): tensor for tensor in tensors})
            model.register_forward_pre_hook(self._stop_if_cancelled)
            self._own.pipeline = transformers.AutomaticSpeechRecognitionPipeline(
                model, feature_extractor=self._extractor, tokenizer=copy.deepcopy(self._tokenizer), device=model.device
            )
        return self._own.pipeline

    def _stop_if_cancelled(self, *_: Any) -> None:
        if self._own.item.job.owner.request.cancelled:
            raise Cancelled("the request was cancelled")

    def _transcribe_part(self, transcript: _Transcript) -> None:
        samples, start = transcript.recording.next_part(), transcript.seconds
        result = self._recognize(samples, transcript.parameters | {"language": transcript.language})
        chunks = result.get("chunks", [])
        heard = (chunk["language"] for chunk in chunks if chunk.get("language"))
        transcript.language = transcript.language or next(heard, "")
        transcript.texts.append(result["text"].strip())
        transcript.seconds += len(samples) / self._extractor.sampling_rate
        if transcript.parameters["timestamps"] != "none":
            transcript.segments += [_segment(chunk, start, transcript.seconds) for chunk in chunks]

    def _recognize(self, samples: Array, chosen: dict[str, Any]) -> Any:
        pipeline, rate = self._pipeline(), self._extractor.sampling_rate
        is_long = len(samples) > _WINDOW_SECONDS * rate
        samples = np.pad(samples, (0, max(int(_SHORTEST_SECONDS * rate) - len(samples), 0)))
        if self._is_whisper:
            return pipeline(samples, **self._whisper_arguments(pipeline, chosen, is_long))
        timestamps = None if chosen["timestamps"] == "none" else "word"
        return pipeline(samples, return_timestamps=timestamps, chunk_length_s=_WINDOW_SECONDS if is_long else None)

    def _whisper_arguments(self, pipeline: Any, chosen: dict[str, Any], is_long: bool) -> dict[str, Any]:
        generation: dict[str, Any] = {}
        if self._is_multilingual:
            generation["task"] = "translate" if chosen["translate"] else "transcribe"
            if chosen["language"]:
                generation["language"] = chosen["language"]
        if chosen["temperature"]:
            generation["temperature"] = float(chosen["temperature"])
        if chosen["prompt"].strip():
            try:
                ids = pipeline.tokenizer.get_prompt_ids(chosen["prompt"], return_tensors="pt")
            except ValueError as error:
                raise InvalidArgument(f"parameter 'prompt' cannot be used: {error}") from None
            if len(ids) > (most := self._model.config.max_target_positions // 2):
                raise InvalidArgument(f"parameter 'prompt' has {len(ids)} tokens, and the limit is {most}")
            generation["prompt_ids"] = ids.to(pipeline.device)
            # The prompt and four special tokens share the decoder's positions with the answer.
            generation["max_new_tokens"] = min(2 * most - len(ids) - 4, 256)
        # Whisper moves through a long recording by its timestamps.
        timed = chosen["timestamps"] != "none" or is_long
        timestamps = "word" if chosen["timestamps"] == "word" else timed
        return {"return_timestamps": timestamps, "return_language": True, "generate_kwargs": generation}


def _segment(chunk: dict[str, Any], part_start: float, part_end: float) -> dict[str, Any]:
    """Whisper gives no end for speech that the recording cuts off."""
    start, end = chunk["timestamp"]
    return {
        "start": round(part_start + float(start or 0), 3),
        "end": round(part_end if end is None else part_start + float(end), 3),
        "text": chunk["text"].strip(),
    }
