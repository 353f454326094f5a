"""The `doctor` section of a config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, model_validator

from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.references import Code, Reference
from steadyrl.core.settings import Settings
from steadyrl.doctor.checks import CHECKS
from steadyrl.doctor.findings import CODES, CheckRunner


class DoctorSettings(Settings):
    """Diagnostics during training. These do not affect results."""

    enabled: bool = Field(True, description="Log diagnostics with the metrics, and warn about problems.")
    ignore: tuple[str, ...] = Field((), description="Warning codes to suppress.")
    checks: tuple[Annotated[Any, Code()], ...] = Field((), description="Custom checks, each as file.py:function.")

    @model_validator(mode="after")
    def _codes_are_known(self) -> "DoctorSettings":
        for code in (code for code in self.ignore if code not in CODES and not self.checks):
            hint = suggestion(code, CODES) or f" The codes are: {', '.join(CODES)}."
            raise SettingError("ignore", f"has {code!r}, which is no finding's code.{hint}")
        return self

    def located(self, folder: Path) -> "DoctorSettings":
        checks = tuple(Reference.find("doctor.checks", check, folder) for check in self.checks)
        for check in (check for check in checks if not callable(check.load())):
            raise SettingError(check.key, f"names {check.target}, which is no function. Name one that takes a chart.")
        return self.model_copy(update={"checks": checks})

    def runner(self, config: Mapping[str, Any]) -> CheckRunner:
        return CheckRunner(config, [*CHECKS, *(check.load() for check in self.checks)], self.ignore)
