"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import html
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from despina import Client, Response
from despina_openai.errors import Refusal
from despina_openai.forms import read_form
from despina_openai.schema import Object, TranscriptionRequest, convert
from despina_openai.target import Target


class Transcription:
    """One request, checked when it is made. The route then calls `whole`, or `chunks` if it streams."""

    translates = False

    def __init__(self, client: Client, body: bytes, trace: str, content_type: str) -> None:
        fields = read_form(body, content_type)
        if isinstance(fields.get("file"), str):
            raise Refusal("'file' must be the audio itself, sent with a filename, as from: curl -F file=@FILE", "file")
        self._request = request = convert(fields, TranscriptionRequest, from_text=True)
        self._format, self.stream = request.response_format, request.stream
        if request.timestamp_granularities and self._format != "verbose_json":
            raise Refusal("timestamps need the response_format verbose_json", "timestamp_granularities")
        if self.stream and self._format not in ("json", "text"):
            raise Refusal("a stream needs the response_format json or text", "stream")
        self._target = target = Target(client, request.model, trace)
        if not target.transcribes:
            raise target.refuse_task("does not transcribe", "one that does has the input 'audio' and the output 'text'")
        self._options = target.options(
            language=("language", request.language),
            prompt=("prompt", request.prompt),
            temperature=("temperature", request.temperature or None),
            translate=("translate", self.translates or None),
        )
        if self._format not in ("json", "text"):
            target.need_output("segments", "response_format")
            target.options(response_format=("timestamps", "segment"))

    async def whole(self) -> Object | str:
        if self._format == "verbose_json":
            return await self._verbose()
        if self._format in ("srt", "vtt"):
            return subtitles(_timed(await self._run("segment")), self._format)
        response = await self._run()
        return f"{_text(response)}\n" if self._format == "text" else {"text": _text(response), **_usage(response)}

    async def chunks(self) -> AsyncGenerator[Object, None]:
        """The model answers once, so the whole text is one delta."""
        text = _text(await self._run())
        yield {"type": "transcript.text.delta", "delta": text}
        yield {"type": "transcript.text.done", "text": text}

    async def _verbose(self) -> Object:
        answer: Object = {"task": "translate" if self.translates else "transcribe"}
        # A run gives one kind of timestamp. The text is that of the last, which is the segments' if both are asked for.
        for kind in sorted(set(self._request.timestamp_granularities or ["segment"]), reverse=True):
            response = await self._run(kind)
            timed = _timed(response)
            if kind == "word":
                answer["words"] = [{"word": it["text"].strip(), "start": it["start"], "end": it["end"]} for it in timed]
            else:
                answer["segments"] = [{"id": index, **it} for index, it in enumerate(timed)]
        if "language" in response.outputs:
            answer["language"] = _text(response, "language")
        if "duration" in response.outputs:
            answer["duration"] = _seconds(response)
        return answer | {"text": _text(response), **_usage(response)}

    async def _run(self, timestamps: str = "") -> Response:
        target, options = self._target, self._options | ({"timestamps": timestamps} if timestamps else {})
        others = [name for name in ("language", "duration", "segments") if name in target.outputs]
        return await target.infer({"audio": target.column("audio", [self._request.file])}, "text", others, options)


class Translation(Transcription):
    """The same, into English."""

    translates = True


def subtitles(segments: list[Object], kind: str) -> str:
    """As SubRip (`srt`) or WebVTT (`vtt`)."""

    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        mark = "," if kind == "srt" else "."
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{mark}{milliseconds % 1000:03}"

    cues = [] if kind == "srt" else ["WEBVTT\n\n"]
    for number, segment in enumerate((each for each in segments if each["text"].strip()), 1):
        # A blank line would end the cue, and WebVTT reads markup.
        span, text = f"{clock(segment['start'])} --> {clock(segment['end'])}", " ".join(segment["text"].split())
        cues.append(f"{number}\n{span}\n{text}\n\n" if kind == "srt" else f"{span}\n{html.escape(text, False)}\n\n")
    return "".join(cues)


def _text(response: Response, output: str = "text") -> str:
    value: Any = response[output].flat[0]
    return str(value.decode(errors="replace") if isinstance(value, bytes) else value).strip()


def _timed(response: Response) -> list[Object]:
    return msgspec.json.decode(_text(response, "segments"), type=list[Object])


def _seconds(response: Response) -> float:
    return round(float(response["duration"].flat[0]), 3)


def _usage(response: Response) -> Object:
    return {"usage": {"type": "duration", "seconds": _seconds(response)}} if "duration" in response.outputs else {}
