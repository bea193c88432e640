"""Export of a controller as an Arduino library, with an example sketch."""

from pathlib import PurePath

from evoctl.codegen.c import render_c_header
from evoctl.codegen.checksum import add_checksum
from evoctl.codegen.link import get_link_path, get_link_period_us, render_link_header
from evoctl.codegen.metadata import describe_export
from evoctl.codegen.rendering import render_template
from evoctl.controllers.controller import Controller
from evoctl.errors import InputError

# The headers of the core and of the libraries that come with the IDE. Windows and macOS ignore the case of file names.
_ARDUINO_HEADERS = """
    binary client hardwareserial ipaddress print printable server stream udp wcharacter wstring
    eeprom ethernet firmata hid keyboard liquidcrystal mouse sd servo softwareserial spi stepper tft wifi wire
"""


def render_arduino_library(controller: Controller, name: str) -> dict[str, str]:
    """Return the text of each file of the library `name`, by its path relative to the export directory."""
    if name.lower() in _ARDUINO_HEADERS.split():
        raise InputError(
            f"The name {name!r} conflicts with Arduino, which has a header of its own named {name}.h, ignoring case. "
            f"Try --name {name}_ctl."
        )
    context = {
        "name": name,
        "macro": name.upper(),
        "metadata": describe_export(controller),
        "fixed": bool(controller.quantized),
        "period_us": get_link_period_us(controller),
    }
    header, link_header, properties, sketch = get_library_paths(name)
    return {
        header: render_c_header(controller, name),
        link_header: render_link_header(controller, name),
        properties: add_checksum(
            render_template("arduino/library.properties.j2", **context), PurePath(properties).suffix
        ),
        sketch: add_checksum(render_template("arduino/sketch.ino.j2", **context), PurePath(sketch).suffix),
    }


def get_library_paths(name: str) -> list[str]:
    """Return the paths of the header, the link header, the properties and the sketch in the export directory."""
    # The directory is not NAME, which MicroPython would import instead of NAME.py.
    files = (
        f"src/{name}.h",
        f"src/{get_link_path(name)}",
        "library.properties",
        "examples/ControlLoop/ControlLoop.ino",
    )
    return [f"{name}_arduino/{file}" for file in files]
