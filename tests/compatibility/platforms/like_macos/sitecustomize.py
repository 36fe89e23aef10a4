"""On PYTHONPATH, this takes from a server, its workers and its frontends what Linux has and macOS lacks.

Libraries keep their /proc and their `sys.platform`, since their macOS builds are other code.
"""

import errno
import importlib
import os
import resource
import socket
import sys

import psutil
import uvloop  # noqa: F401 - it takes only a real `str` for the platform, and reads that as it is imported.

MISSING = {
    "fcntl": ("F_SETSIG", "F_GETSIG", "F_SETPIPE_SZ", "F_GETPIPE_SZ", "F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_", "DN_"),
    "mmap": ("MAP_POPULATE", "MAP_STACK", "MAP_DENYWRITE", "MADV_HUGEPAGE", "MADV_REMOVE", "MADV_DONTFORK"),
    "os": (
        *("memfd_create", "MFD_", "eventfd", "EFD_", "timerfd_", "TFD_", "pidfd_open", "P_PIDFD", "pipe2", "splice"),
        *("sched_getaffinity", "sched_setaffinity", "posix_fadvise", "posix_fallocate", "fdatasync", "O_TMPFILE"),
        *("O_PATH", "O_NOATIME", "copy_file_range", "getrandom", "unshare", "setns"),
    ),
    "resource": ("prlimit", "RUSAGE_THREAD"),
    "signal": ("pidfd_send_signal", "sigtimedwait", "sigwaitinfo", "SIGRTM", "SIGPWR"),
    "socket": (
        *("TCP_USER_TIMEOUT", "TCP_CORK", "TCP_QUICKACK", "TCP_DEFER_ACCEPT", "TCP_INFO", "TCP_KEEPIDLE", "MSG_MORE"),
        *("MSG_CMSG_CLOEXEC", "SOCK_CLOEXEC", "SOCK_NONBLOCK", "SOCK_SEQPACKET", "SO_PEERCRED", "SO_PASSCRED"),
    ),
    "time": ("CLOCK_BOOTTIME", "CLOCK_TAI", "pthread_getcpuclockid"),
}
OPEN_MAX, FIRST_LIMIT, SOCKET_BUFFER = 10240, 256, 8192


def called_by_despina():
    frame = sys._getframe(2)
    while frame and (package := frame.f_globals.get("__package__") or frame.f_globals.get("__name__", "")):
        if package.partition(".")[0] not in sys.stdlib_module_names:
            return package.startswith("despina")
        frame = frame.f_back
    return False


class Platform(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return other == ("darwin" if called_by_despina() else "linux")

    def __ne__(self, other):
        return other != ("darwin" if called_by_despina() else "linux")


def refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir"):
        if str(arguments[0]).startswith(("/proc", "/sys/", "/dev/shm")) and called_by_despina():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), arguments[0])
    elif event == "ctypes.dlsym" and not str(arguments[1]).startswith("Py") and called_by_despina():
        raise AttributeError(f"symbol not found: {arguments[1]}")


def setrlimit(kind, limits, real=resource.setrlimit):
    if kind == resource.RLIMIT_NOFILE and not 0 <= limits[0] <= OPEN_MAX:
        raise ValueError("current limit exceeds maximum limit")
    real(kind, (limits[0], real_getrlimit(kind)[1]))


def getrlimit(kind):
    soft, hard = real_getrlimit(kind)
    return soft, 2**63 - 1 if kind == resource.RLIMIT_NOFILE else hard


def socketpair(*arguments, real=socket.socketpair):
    pair = real(*arguments)
    for end in pair:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER)
    return pair


def memory_full_info(process):
    raise psutil.AccessDenied(process.pid)


for module, starts in MISSING.items():
    module = importlib.import_module(module)
    for name in [name for name in vars(module) if name.startswith(starts)]:
        delattr(module, name)
real_getrlimit = resource.getrlimit
if "LIKE_MACOS_STARTED" not in os.environ:
    os.environ["LIKE_MACOS_STARTED"] = "1"
    setrlimit(resource.RLIMIT_NOFILE, (FIRST_LIMIT, None))
resource.setrlimit, resource.getrlimit = setrlimit, getrlimit
socket.socketpair = socketpair
psutil.Process.memory_full_info = memory_full_info
sys.platform = Platform("linux")
sys.addaudithook(refuse)
