"""Finds a model's file, tells its format by its content, and reads it."""

import re
from pathlib import Path

import treelite

from despina.backend import ConfigError, Error, InvalidArgument, read_text
from despina_fil import FILENAMES
from despina_fil.lightgbm_text import read_lightgbm
from despina_fil.options import Options
from despina_fil.sklearn_pickle import read_sklearn
from despina_fil.source import Source
from despina_fil.xgboost_model import read_old_binary, read_xgboost

_PICKLE_SUFFIXES = (".joblib", ".pickle", ".pkl")
_LINEAR = "its booster is gblinear, which has no trees"


def choose_file(found: Path, options: Options) -> Path:
    """The server takes the first usual name that exists. In a folder with several, `model_type` has the say."""
    own = FILENAMES.get(options.model_type, ())
    if found.name not in own and any(found.name in names for names in FILENAMES.values()):
        return next((path for name in own if (path := found.with_name(name)).exists()), found)
    return found


def read_model(file: Path, options: Options) -> Source:
    try:
        kind, content = _recognise(file, options)
        # XGBoost itself writes any of its formats under any name.
        if options.model_type and options.model_type.split("_")[0] != kind.split("_")[0]:
            message = f"parameter 'model_type' is '{options.model_type}' but {file} is of type '{kind}'"
            raise ConfigError(message, "parameters[model_type]")
        return _read(kind, file, content, options)
    except Error:
        raise
    except Exception as error:
        # Treelite starts with a time and a C++ location, and may end with an excerpt and a stack.
        reason = re.sub(r"^\[[\d:]+\] \S+: ", "", str(error)).partition("\n")[0] or type(error).__name__
        if "Handler error" in reason:
            reason += " If it has a field that treelite does not know, set parameter xgboost_allow_unknown_field."
        raise InvalidArgument(f"cannot read {file}: {reason}") from None


def _recognise(file: Path, options: Options) -> tuple[str, str | bytes]:
    """The file's `model_type`, and its content, which is text for the text formats."""
    content = file.read_bytes()
    # Treelite's binary readers trust the sizes that they find, so they must never see a file of another kind.
    if re.match(rb"\{[iUIlL]", content):
        return "xgboost_ubj", content
    if re.match(rb"[\x03-\x09]\0{3}.\0{3}.\0{3}[\x01-\x03]{2}", content, re.DOTALL):
        return "treelite_checkpoint", content
    if re.search(rb"\0{7}(gbtree|dart|gblinear)", content[:256]):
        return "xgboost", content
    if re.match(rb"\x80[\x02-\x05]", content):
        return "sklearn", content
    unknown = "it is not an XGBoost model, a LightGBM model, a treelite checkpoint or a pickle"
    try:
        text = read_text(file, limit=len(content))
    except InvalidArgument as error:
        # joblib compresses in several ways.
        if file.suffix in _PICKLE_SUFFIXES or options.model_type == "sklearn":
            return "sklearn", content
        raise ValueError(f"{unknown}, unless it is one in another encoding: {error.message}") from None
    if re.match(r'\s*\{\s*"', text):
        return "xgboost_json", text
    if re.match(r"\s*tree[ \t]*\n", text):
        return "lightgbm", text
    if file.suffix in _PICKLE_SUFFIXES or options.model_type == "sklearn":
        return "sklearn", content
    raise ValueError(unknown)


def _read(kind: str, file: Path, content: str | bytes, options: Options) -> Source:
    if isinstance(content, str):
        if kind == "lightgbm":
            return read_lightgbm(file, content)
        if re.search(r'"name"\s*:\s*"gblinear"', content):
            raise ValueError(_LINEAR)
        return read_xgboost(content, options)
    if kind == "sklearn":
        if not options.allow_pickle:
            raise InvalidArgument(
                f"{file} is a pickle, and loading one can run any code; if you trust the repository, start the server "
                "with --backend-config=fil,allow-pickle=true, or else save the model as a treelite checkpoint"
            )
        return read_sklearn(file)
    if kind == "treelite_checkpoint":
        try:
            model = treelite.Model.deserialize_bytes(content)
        except treelite.TreeliteError as error:
            raise ValueError("the checkpoint is cut short") if "iostream error" in str(error) else error from None
        # Some releases read past the end without complaint. Only version 4 is written back at the same length.
        if content[0] == 4 and len(model.serialize_bytes()) > len(content):
            raise ValueError("the checkpoint is cut short")
        return Source(model, double=model.input_type == "float64")
    if re.search(rb"[\0\x08]gblinear", content):
        raise ValueError(_LINEAR)
    return read_old_binary(file, content, options) if kind == "xgboost" else read_xgboost(content, options)
