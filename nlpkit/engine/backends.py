"""Choose and start a backend."""

from nlpkit.core.backend import Backend
from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.engine.settings import MachineSettings


def start_backend(machine: MachineSettings) -> tuple[str, Backend]:
    """The named backend, or else the first that is installed."""
    entries = registry().entries("backend")
    name = machine.backend or next((entry.name for entry in entries if entry.installed), None)
    if name is None:
        commands = " or ".join(entry.install_command for entry in entries)
        raise NlpkitError(f"No backend is installed. In a clone of nlpkit, run: {commands}")
    return name, registry().load("backend", name)(machine.device, machine.precision)
