"""`make api`: writes today's public API to snapshot.txt."""

import sys
from pathlib import Path

from compatibility.public_api import facts
from compatibility.public_api.modules import python_facts
from compatibility.public_api.served import served_facts
from compatibility.public_api.settings import setting_facts

FILE = Path(__file__).with_name("snapshot.txt")


def recorded():
    return facts.read(FILE.read_text(encoding="utf-8"))


def current():
    return python_facts() | setting_facts() | served_facts()


def main(arguments):
    now = current()
    changes = facts.compare(recorded(), now)
    print(str(changes) or "The public API has not changed.")
    if changes.breaks and arguments != ["--allow-breaks"]:
        return "\nNothing was written. If what broke was never released: make api FLAGS=--allow-breaks"
    FILE.write_text(facts.write(now), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
