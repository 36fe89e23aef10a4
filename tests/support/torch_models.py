"""PyTorch modules as the files of a model's folder."""

import inspect
import io
import os
import tempfile
import warnings
import zlib

import torch

from despina.backend.context import cache_root


def scripted(module):
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.jit.save(torch.jit.script(module), buffer)
    return {"1/model.pt": buffer.getvalue()}


def exported(module, arguments, keywords=None, shapes=None):
    buffer = io.BytesIO()
    torch.export.save(torch.export.export(module, arguments, keywords, dynamic_shapes=shapes), buffer)
    return {"1/model.pt2": buffer.getvalue()}


class Mixer(torch.nn.Module):
    """Has a nested argument, a keyword, weights, two variable dimensions and a lookup that can fail."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.arange(30.0).reshape(10, 3) / 7)

    def forward(self, grid, extra, *, scale):
        mixed = (grid + self.table[extra["ids"]]) * scale[:, :, None]
        return {"mixed": mixed, "positive": (grid > 0).sum((1, 2))}


def mixer_package(device="cpu"):
    """`Mixer` through AOTInductor."""

    def program():
        rows, length = torch.export.Dim("rows", max=16), torch.export.Dim("length", max=64)
        # The grid's rows are not contiguous, as those of an image with its channels last are not.
        grid = torch.ones(2, 3, 5, device=device).transpose(1, 2)
        return torch.export.export(
            Mixer().to(device),
            (grid, {"ids": torch.ones(2, 5, dtype=torch.int64, device=device)}),
            {"scale": torch.ones(2, 1, device=device)},
            dynamic_shapes={"grid": {0: rows, 1: length}, "extra": {"ids": (rows, length)}, "scale": {0: rows}},
        )

    return _package(f"mixer-{device}", inspect.getsource(Mixer) + inspect.getsource(mixer_package), program)


class Patches(torch.nn.Module):
    def forward(self, x):
        return x.reshape(x.shape[0], -1, 4).sum(2)


def patches_package():
    """`Patches` through AOTInductor. Its width is a multiple of 4, and no other size says which."""

    def program():
        shape = {0: torch.export.Dim("rows", max=8), 1: 4 * torch.export.Dim("patches", min=2, max=64)}
        return torch.export.export(Patches(), (torch.ones(3, 16),), dynamic_shapes=(shape,))

    return _package("patches", inspect.getsource(Patches) + inspect.getsource(patches_package), program)


def training_package():
    """A dropout through AOTInductor, with no `.eval()`."""

    def program():
        return torch.export.export(torch.nn.Dropout(0.5), (torch.ones(2, 4),))

    return _package("training", inspect.getsource(training_package), program)


def _package(name, recipe, program):
    """Compiling is slow, so the result is kept between runs."""
    key = f"{torch.__version__}-{torch.backends.cpu.get_cpu_capability()}-{zlib.crc32(recipe.encode()):08x}"
    file = cache_root() / "tests" / f"{name}-{key}.pt2"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            # Most of the time would go to trying the compiler on each instruction set, and to optimising.
            quick = {"cpp.vec_isa_ok": False, "aot_inductor.precompile_headers": False}
            quick["aot_inductor.compile_wrapper_opt_level"] = "O0"
            target = f"{folder}/model.pt2"
            torch._inductor.aoti_compile_and_package(program(), package_path=target, inductor_configs=quick)
            os.replace(target, file)
    return {"1/model.pt2": file}
