"""Names the optional package that a feature lacks, and the command that installs it."""

from importlib.util import find_spec

from whimbrel.core.errors import SettingsError

_PACKAGES = {
    "audio": ("av",),
    "cuda": ("torch", "triton"),
    "distributed": ("torch", "greenlet"),
    "flashinfer": ("flashinfer", "torch", "triton"),
    "mistral": ("mistral_common",),
    # These are no extras, since each kind of device has its own build.
    "torch": ("torch",),
    "torch-npu": ("torch_npu",),
}


def require_extra(extra: str, feature: str) -> None:
    """Refuse `feature` unless the packages of `extra` are installed. It imports none of them."""
    for package in _PACKAGES[extra]:
        if find_spec(package) is None:
            target = extra if extra.startswith("torch") else f'"whimbrel[{extra}]"'
            raise SettingsError(f"{feature} needs the package {package}: pip install {target}")
