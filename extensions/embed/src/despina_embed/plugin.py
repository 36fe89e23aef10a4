"""Registers the command. Every server start imports this, so it imports little."""

import logging

from despina.plugins import CommandSpec, hookimpl
from despina_embed.namesakes import conflict


@hookimpl
def despina_commands() -> list[CommandSpec]:
    return [CommandSpec("build-c-api", "despina_embed.c_api.build:main", "make libtritonserver.so and its header")]


@hookimpl
def despina_configure() -> None:
    # If NVIDIA's files have replaced ours, no import of `tritonserver` is left to say so.
    if found := conflict():
        logging.getLogger("despina").warning("%s", found)
