"""Seeded fuzzing of both parsers: the PC's, and the board's under AddressSanitizer and UndefinedBehaviorSanitizer."""

import io
import random
import struct
import subprocess
import zlib
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from evoctl.board.capture import SampleLog, run_capture
from evoctl.board.connection import Connection
from evoctl.board.excitation import CaptureOptions, create_plan
from evoctl.board.framing import FrameDecoder, encode_frame
from evoctl.board.replay import BoardTarget
from evoctl.codegen.link import pack_weights, render_link_header
from evoctl.codegen.link_protocol import CHUNK_SIZE, HASH_SIZE, Message, WireFormat
from evoctl.errors import EvoctlError
from evoctl.quantization.program import WEIGHT_TYPES
from tests.board.boards import DIRECTORY, LockstepMachine, MachinePort, Rig, build_host_firmware
from tests.board.rigs import pack_plan
from tests.support.targets import make_contract
from tests.verification.samples import CONTINUOUS, DISCRETE, Sample
from tests.verification.tools import require_programs


@pytest.mark.parametrize(
    ("data", "encoded"),  # the COBS encoding of each, by its definition
    [
        ("00", "0101"),
        ("11220033", "0311220233"),
        ("11000000", "0211010101"),
        (bytes(range(1, 256)).hex(), "ff" + bytes(range(1, 255)).hex() + "02ff"),
    ],
)
def test_frame_is_cobs_of_message_and_crc(data, encoded):
    message = bytes.fromhex(data) + b"\0"  # ends the last block of the example
    crc = zlib.crc32(message).to_bytes(4, "little")
    assert 0 not in crc
    assert encode_frame(message) == bytes.fromhex(encoded) + b"\5" + crc + b"\0"


def test_decoder_returns_exactly_the_intact_messages():
    generator = random.Random(0)
    expected = []
    stream = bytearray()
    for _ in range(3000):
        size = generator.choice([1, 5, 30, 249, 250, 251, 253, 254, 255, 504, 508])
        message = generator.choice([bytes(size), b"\xff" * size, generator.randbytes(size)])
        frame = bytearray(encode_frame(message))
        match generator.randrange(4):
            case 0:
                expected.append(message)
            case 1:
                frame[generator.randrange(len(frame) - 1)] ^= generator.randrange(1, 256)
            case 2:
                del frame[generator.randrange(len(frame) - 2) : -1]
            case 3:
                frame[:-1] = generator.randbytes(size)
        stream += frame
    decoder = FrameDecoder()
    cuts = sorted(generator.sample(range(len(stream)), 2000))
    pieces = (bytes(stream[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True))
    assert [message for piece in pieces for message in decoder.decode_bytes(piece)] == expected
    assert decoder.invalid_count > 2000


class MutatingPort(MachinePort):
    """Changes some of the board's messages, and gives them a valid CRC, so that they reach the PC's parsers."""

    def __init__(self, machine, generator):
        super().__init__(machine)
        self._generator = generator
        self._decoder = FrameDecoder()

    def read(self):
        return b"".join(encode_frame(self._mutate(message)) for message in self._decoder.decode_bytes(super().read()))

    def _mutate(self, message):
        generator = self._generator
        index = generator.randrange(1, len(message))
        match generator.randrange(40):
            case 0:
                return message[:index]
            case 1:
                return message + generator.randbytes(index)
            case 2:
                return message[:index] + generator.randbytes(len(message) - index)
            case 3:
                return message[:index] + generator.choice([b"\0", b"\xff"]) * (len(message) - index)
        return message


@pytest.mark.slow
def test_invalid_messages_raise_only_evoctl_errors(tmp_path):
    controller = Sample("pid", make_contract(), "float32", 0).create_controller()
    machine = LockstepMachine(build_host_firmware(tmp_path, controller), controller, Rig(controller))
    plan = create_plan(controller, CaptureOptions(0.3, "prbs"), 10_000, 0)
    generator = random.Random(0)
    completed_count = 0
    for _ in range(200):
        with suppress(EvoctlError):
            connection = Connection(MutatingPort(machine, generator))
            connection.describe_differences(controller)
            arm_payload = plan.pack(WireFormat.from_controller(controller), connection.request_status().fault)
            BoardTarget(connection, controller).step(np.zeros(3, np.float32))
            log = SampleLog(io.StringIO(), controller, plan, 10_000)
            run_capture(connection, arm_payload, plan, log, lambda progress: None)
            assert log.row_count <= plan.step_count
            completed_count += 1
    assert 20 < completed_count < 180


def generate_records(controller, generator, count):
    """Yield the operation and the data of `count` groups of records for fuzzer.c."""
    raw_bytes, command, commit, wait, readings, firmware_call, write_limit = range(7)
    wire_format = WireFormat.from_controller(controller)
    low, high = np.array([(input.low, input.high) for input in controller.contract.inputs]).T
    sizes = [0, 1, 4, CHUNK_SIZE, wire_format.plan.size, wire_format.observation.size]
    for _ in range(count):
        match generator.randrange(10):
            case 0:
                yield raw_bytes, generator.randbytes(generator.randrange(256))
            case 1 | 2:
                size = generator.choice([*sizes, generator.randrange(255)])
                yield command, bytes([generator.choice([*Message, 0, 12, 255])]) + generator.randbytes(size)
            case 3:  # a valid mode and waveform, with any gains, offsets and counts
                plan = bytearray(generator.randbytes(wire_format.plan.size))
                output_count = len(controller.contract.outputs)
                settings = (generator.choice([0, 3, 999]), generator.choice([2, 3]), generator.randrange(4))
                struct.pack_into("<HBBB", plan, 8 + 8 * output_count, *settings, generator.randrange(4))
                plan[4:8] = generator.choice([plan[4:8], b"\2\0\0\0"])
                yield command, bytes([Message.ARM]) + generator.choice([bytes(plan), pack_plan(controller)])
            case 4:  # an integer weight must be within its range, which the PC guarantees and the CRC protects
                weights = pack_weights(controller)
                is_integer = controller.precision in WEIGHT_TYPES
                image = generator.randbytes(HASH_SIZE) + (weights if is_integer else generator.randbytes(len(weights)))
                yield command, bytes([Message.UPLOAD_BEGIN])
                for start in range(0, len(image), CHUNK_SIZE):
                    yield command, bytes([Message.UPLOAD_DATA]) + image[start : start + CHUNK_SIZE]
                yield commit, b""
            case 5 | 6:
                yield wait, generator.randbytes(generator.choice([1, 5, 60]))
            case 7:
                row = controller.to_core_inputs(np.float32(low + (high - low) * generator.random()))
                yield readings, generator.choice([row.tobytes()] * 3 + [generator.randbytes(row.nbytes)])
            case 8:
                yield firmware_call, generator.randbytes(1)
            case 9:
                yield write_limit, bytes([generator.choice([0, 1, 7, 255])])


TRIPPING_INPUTS = (replace(CONTINUOUS.inputs[0], trip=(-3, 3)), *CONTINUOUS.inputs[1:])


@pytest.mark.slow
@require_programs("clang")
@pytest.mark.parametrize(
    ("sample", "bank_count"),
    [
        (Sample("rnn:3+direct", replace(CONTINUOUS, inputs=TRIPPING_INPUTS), "float32", 0), 2),
        (Sample("pid", replace(CONTINUOUS, inputs=TRIPPING_INPUTS), "int16", 0), 1),
        (Sample("softmax", replace(DISCRETE, inputs=TRIPPING_INPUTS), "float32", 0), 1),
    ],
    ids=str,
)
def test_board_parser_keeps_invariants_under_sanitizers(tmp_path, sample, bank_count):
    controller = sample.create_controller()
    header = render_link_header(controller, "controller")
    if bank_count == 1:  # also take the AVR's byte-wide sizes and small buffer
        header = header.replace("#ifdef __AVR__ /* RAM is scarce", "#if 1 /* RAM is scarce")
        assert "#if 1 " in header
    (tmp_path / "controller_link.h").write_text(header)
    flags = [
        "-O1",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        f"-DCONTROLLER_LINK_WEIGHT_BANKS={bank_count}",
    ]
    subprocess.run(["clang", *flags, "-I.", DIRECTORY / "fuzzer.c", "-o", "fuzzer"], cwd=tmp_path, check=True)
    records = generate_records(controller, random.Random(0), 24_000)
    data = b"".join(bytes([operation, len(data)]) + data for operation, data in records)
    process = subprocess.run([tmp_path / "fuzzer"], input=data, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    counts = list(map(int, process.stdout.split()))  # drives, uploads, bytes written, and each kind of fault
    assert len(counts) == 6 and min(counts) > 20, counts
