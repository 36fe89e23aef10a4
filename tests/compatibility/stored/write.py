"""Has a release write the files that users keep, into a folder named after it. test_stored.py opens every such folder.

Run it once for each release, from this tree's root, with that release installed in an environment of its own:

    PYTHONPATH=tests:. .venv/bin/python -m compatibility.stored.write RELEASE_ENV/bin/despina

The release needs the extra `redis`. Never edit or rewrite a folder that is there.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from support.control import Control, adder, ok
from support.redis_server import Redis

from despina.testing import ServerProcess

# A cache key covers the completed config, so the config leaves nothing to the machine.
CACHED = "response_cache { enable: true }\ninstance_group { kind: KIND_CPU count: 1 }\n"
KEYS = """inference                 inference-key-of-a-test   # a client
administration            administration-key-of-a-test
inference,administration  both-rights-key-of-a-test
"""


def write(despina):
    release = subprocess.check_output([despina, "--version"], text=True).split()[-1]
    folder = Path(__file__).parent / release
    folder.mkdir()
    (folder / "keys.txt").write_text(KEYS)
    with tempfile.TemporaryDirectory() as scratch, Redis(Path(scratch)) as store:
        file = Path(scratch, "adder.onnx")
        for name, amount in [("rolled", 1), ("rolled", 2), ("rolled", 3), ("cached", 7)]:
            file.write_bytes(adder(amount))
            subprocess.run([despina, "add", file, f"--name={name}"], cwd=folder, check=True)
        with (folder / "models/cached/config.pbtxt").open("a") as config:
            config.write(CACHED)

        flags = ("--model-control-mode=explicit", "--load-model=*", f"--api-key-file={folder}/keys.txt", *store.flags)
        with ServerProcess(folder / "models", *flags, command=[despina]) as server:
            api = Control(server)
            api.http.headers["Authorization"] = "Bearer both-rights-key-of-a-test"
            ok(api.rollout("rolled", "promote", version=1, persist=True))
            ok(api.rollout("rolled", "promote", version=2))
            ok(api.rollout("rolled", "stage", version=3, share=0.25, mirror=0.5))
            api.infer("cached", 10)
        entries = {key.decode(): store.client.get(key).hex() for key in store.client.scan_iter()}
        (folder / "redis.json").write_text(json.dumps(entries, indent=2) + "\n")


if __name__ == "__main__":
    write(str(Path(sys.argv[1]).absolute()))
