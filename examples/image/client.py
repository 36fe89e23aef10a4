"""Prints the likeliest labels of a JPEG or PNG photograph."""

import argparse
import sys
from pathlib import Path

import numpy as np
from tritonclient.http import InferenceServerClient, InferenceServerException, InferInput


def classify(client: InferenceServerClient, file: bytes) -> list[tuple[str, float]]:
    jpeg = InferInput("jpeg", [1, 1], "BYTES").set_data_from_numpy(np.array([[file]], object))
    result = client.infer("classify", [jpeg])
    pairs = zip(result.as_numpy("labels")[0], result.as_numpy("scores")[0], strict=True)
    return [(label.decode(), float(score)) for label, score in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", type=Path)
    parser.add_argument("--url", default="localhost:8000", help="the server's HTTP address")
    arguments = parser.parse_args()
    try:
        with InferenceServerClient(arguments.url) as client:
            for label, score in classify(client, arguments.photograph.read_bytes()):
                print(f"{score:6.1%}  {label}")
    except ConnectionError:
        sys.exit(f"No server answers at {arguments.url}.")
    except (OSError, InferenceServerException) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
