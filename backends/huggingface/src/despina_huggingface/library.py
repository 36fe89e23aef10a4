"""Imports Transformers, and loads tokenizers with it. That needs no PyTorch."""

import os
from typing import Any

from despina.backend import InvalidArgument
from despina_huggingface.options import Options
from despina_huggingface.recipe import NotCovered, Recipe
from despina_huggingface.settings import Settings
from despina_huggingface.tokens import TextTokenizer, TokenizerFacts

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import tokenizers.normalizers
import transformers

__all__ = ["load_tokenizer", "loading_arguments", "transformers"]

transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]

_DEFAULT_LIMIT = 8192
"""For a model that states no limit, since the memory for attention grows with the square of the length."""
# These number their positions from after the padding token's id.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer", "data2vec-text")


def loading_arguments(options: Options) -> dict[str, Any]:
    """Trusted code may live in another repository of the hub. Nothing else may be fetched."""
    return {"trust_remote_code": options.trust_remote_code, "local_files_only": not options.trust_remote_code}


def load_tokenizer(options: Options, recipe: Recipe | None) -> TextTokenizer:
    """The tokenizer that the library would build, which may differ from the model's tokenizer.json."""
    loaded: Any = transformers.AutoTokenizer.from_pretrained(options.folder, **loading_arguments(options))
    if not hasattr(loaded, "backend_tokenizer"):
        fault = f"it has a {type(loaded).__name__}, which the tokenizers library cannot run"
        raise NotCovered(fault) if recipe else InvalidArgument(f"{options.folder} cannot be served: {fault}")
    backend = loaded.backend_tokenizer
    if recipe and recipe.do_lower_case:
        steps = [tokenizers.normalizers.Lowercase(), *([backend.normalizer] if backend.normalizer else [])]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
    facts = TokenizerFacts(
        limit=_limit(loaded.model_max_length, Settings.of_folder(options.folder).object("config.json"), recipe),
        pad_id=loaded.pad_token_id or 0,
        unknown_id=loaded.unk_token_id,
        special_ids=list(loaded.all_special_ids),
        has_type_ids="token_type_ids" in loaded("a"),
        cuts_left=loaded.truncation_side == "left",
        splits_special_tokens=bool(loaded.split_special_tokens),
    )
    return TextTokenizer(backend.to_str(), facts)


def _limit(of_tokenizer: int, config: dict[str, Any], recipe: Recipe | None) -> int:
    if recipe and recipe.max_seq_length:
        return recipe.max_seq_length
    limit = int(of_tokenizer)
    if (positions := config.get("max_position_embeddings") or config.get("n_positions") or 0) > 0:
        offset = config.get("pad_token_id", 1) + 1 if config.get("model_type") in _OFFSET_POSITIONS else 0
        limit = min(limit, positions - offset)
    if limit < 2**31:
        return limit
    if recipe:
        raise NotCovered("it has no limit on a text's length")
    return _DEFAULT_LIMIT
