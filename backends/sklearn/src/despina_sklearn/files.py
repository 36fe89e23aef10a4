"""What a model's file shows without being loaded. The server's own process imports this, so it runs no pickle."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from pathlib import Path

MLMODEL = "MLmodel"

# A pickle opens with its object's module and class. These are the classes that the backend `fil` reads.
_FOREST = re.compile(
    rb"(\x80.(\x95.{8})?|ccopy_reg\n_reconstructor\np0\n\()(\x8c.|c)sklearn\.ensemble\.[\w.]+(\x94\x8c.|\n)"
    rb"((RandomForest|ExtraTrees|(Hist)?GradientBoosting)(Classifier|Regressor)|IsolationForest)",
    re.DOTALL,
)
_OPENING = 160
_MOST_SEARCHED = 256 << 20
_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t].*", re.MULTILINE)


def columns_file(file: Path) -> Path:
    """Where a pipeline's author may say which columns it takes."""
    return file.with_suffix(".columns.json")


def contests(own: Path, rival: Path) -> bool:
    """Whether this backend should load `own`, although another would load `rival`."""
    if own.name == MLMODEL:
        # These are parts of the MLflow model. An ONNX file or a Triton script is a model in its own right.
        if rival.suffix == ".py":
            return b"model_code_path" in _unpacked(own)
        return rival.suffix in (".joblib", ".pkl", ".skops")
    if own != rival or own.suffix == ".skops":
        return False
    opening = _unpacked(own, _OPENING)
    return opening.startswith((b"\x80", b"ccopy_reg")) and not _FOREST.match(opening)


def companions(file: Path) -> dict[str, Path]:
    """The file of column types, the modules beside `file` that it names, and those that they import."""
    found = {"model.columns.json": columns_file(file)} if columns_file(file).is_file() else {}
    beside = {path.stem: [path] for path in file.parent.glob("*.py")}
    beside |= {path.parent.name: sorted(path.parent.rglob("*.py")) for path in file.parent.glob("*/__init__.py")}
    content = _unpacked(file)
    # As pickle's newer protocols, its older ones and skops write a module's name.
    mention = rb'(?:\x8c.|c|"(?:__module__|module_path)": ")%s[\x94\n."]'
    needed = [name for name in beside if re.search(mention % re.escape(name.encode()), content, re.DOTALL)]
    for name in needed:
        for path in beside[name]:
            found[path.relative_to(file.parent).as_posix()] = path
            imports = b" ".join(_IMPORT.findall(path.read_bytes())).decode(errors="replace")
            needed += sorted(set(re.findall(r"\w+", imports)).intersection(beside).difference(needed))
    return found


def saved_release(file: Path) -> str:
    """The release of scikit-learn that wrote the file, or nothing."""
    match = re.search(rb"_sklearn_version.{0,200}?(\d+\.\d+(\.\d+)?)", _unpacked(file), re.DOTALL)
    return match[1].decode() if match else ""


def _unpacked(file: Path, limit: int = _MOST_SEARCHED) -> bytes:
    """The start of a pickle without joblib's compression, or of a skops file's schema. Empty if it is damaged."""
    try:
        with file.open("rb") as stream:
            magic = stream.read(2)
            stream.seek(0)
            if magic == b"PK":
                return zipfile.ZipFile(stream).open("schema.json").read(limit)
            if magic == b"\x1f\x8b":
                return gzip.GzipFile(fileobj=stream).read(limit)
            if magic == b"BZ":
                return bz2.BZ2File(stream).read(limit)
            if magic in (b"\xfd7", b"]\0"):
                return lzma.LZMAFile(stream).read(limit)
            if magic.startswith(b"x"):
                return zlib.decompressobj().decompress(stream.read(max(limit, 4096)), limit)
            return stream.read(limit)
    except (OSError, EOFError, KeyError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile):
        return b""
