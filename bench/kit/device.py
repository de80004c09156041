"""The step that every command starts with: what the device is, and whether its libraries load."""

import json
import platform
from contextlib import suppress

from daemon import start_daemon
from host import KIT, Command, Json, KitError, traind_environment
from schedule import Context
from workloads import Scale


def properties_of(context: Context, device: str) -> Json:
    command: Command = [KIT / "bin/traind-worker", "--describe", device]
    properties: Json = json.loads(context.runner.run(command, traind_environment(), quiet=True))
    return properties


def second_device(context: Context) -> str | None:
    """Another GPU of the same vendor."""
    kind, _, index = context.device.partition(":")
    other = f"{kind}:{1 if index == '0' else 0}"
    with suppress(KitError):
        properties_of(context, other)
        return other
    return None


def inspect_device(context: Context) -> Scale:
    """Writes device.json. Raises if a daemon cannot use the device at all."""
    with start_daemon(context) as daemon:
        (device,) = daemon.trainctl("devices")["devices"]
    dump: Json = {"host": platform.platform(), "device": device}
    if context.on_gpu:
        with context.report.going_on("device, properties"):
            dump["properties"] = properties_of(context, context.device)
    context.report.add_file("device.json", json.dumps(dump, indent=2) + "\n")

    if not context.on_gpu:
        context.report.add("device", True, device["description"])
        return Scale.SMALL
    gpu = device["gpu"]
    libraries = [f"{library['name']} {library['problem'] or library['version']}" for library in gpu["libraries"]]
    detail = "; ".join([gpu["model"], f"driver {gpu['driver']}", *libraries])
    context.report.add("device", not any(library["problem"] for library in gpu["libraries"]), detail)
    return Scale.TINY if "stand-in" in gpu["model"] else Scale.FULL
