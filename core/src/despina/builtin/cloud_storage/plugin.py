"""The hook that opens a bucket."""

from despina.builtin.cloud_storage.location import FORMS
from despina.builtin.cloud_storage.remote import RemoteRepository
from despina.plugins import hookimpl
from despina.plugins.repository import Repository


# Last, so that another plugin can take over one of these schemes.
@hookimpl(trylast=True)
def despina_repository(url: str) -> Repository | None:
    return RemoteRepository(url) if url.partition("://")[0] in FORMS else None
