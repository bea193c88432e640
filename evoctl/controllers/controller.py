"""A trained controller and its file, `controller.json`, which holds all that an export needs in any family."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.contract import BAD_INPUT, BAD_RESULT, Contract, has_signature, is_stochastic
from evoctl.errors import InputError
from evoctl.files import read_limited, write_atomically
from evoctl.graph import FLOAT, Node, Program
from evoctl.graph.program import check_closed, split_by_table
from evoctl.graph.serialization import dump_program, encode_number, load_program
from evoctl.quantization.program import QuantizedProgram
from evoctl.validation import JsonNode

FORMAT = "evoctl controller"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 * 2**20


@dataclass(frozen=True, eq=False)
class Controller:
    spec: str
    contract: Contract
    program: Program  # from readings to actions, in the plant's units at every precision
    weights: Floats  # the Program's tables, concatenated; each value is exact in its table's type
    provenance: Mapping[str, Any] = field(default_factory=dict)
    quantized: QuantizedProgram | None = None  # the integer step inside `program`, if it has one

    def __post_init__(self) -> None:
        program = self.program
        contract = self.contract
        if not has_signature(program, (FLOAT, len(contract.inputs)), (contract.action_type, len(contract.outputs))):
            raise InputError("its program does not match its inputs and outputs")
        if any(guard.status not in (BAD_INPUT, BAD_RESULT) for guard in program.guards):
            raise InputError("its program returns an unknown status")
        check_closed([state.initial for state in program.states], ())
        if np.shape(self.weights) != (program.weight_count,):
            raise InputError(f"it has {np.size(self.weights)} weights, and its program needs {program.weight_count}")
        with np.errstate(all="ignore"):
            rounded = np.concatenate([[], *self.get_tables().values()])
        if not (np.isfinite(rounded).all() and np.allclose(rounded, self.weights, rtol=1e-7, atol=1e-44)):
            raise InputError("a weight is not a finite number of its table's type")
        object.__setattr__(self, "weights", rounded)
        for table, values in self.get_tables().items():
            if (
                table.type is not FLOAT
                and table.declared_range
                and not table.declared_range[0] <= values.min() <= values.max() <= table.declared_range[1]
            ):
                raise InputError(
                    f"a weight in {table.name!r} is beyond the range {table.declared_range} that prevents overflow"
                )

    @property
    def precision(self) -> str:
        return self.quantized.precision if self.quantized else "float32"

    @property
    def is_stochastic(self) -> bool:
        return is_stochastic(self.program)

    @property
    def core_program(self) -> Program:
        """The step without unit conversions: the integer Program if there is one, and otherwise `program`."""
        return self.quantized.program if self.quantized else self.program

    def to_core_inputs(self, readings: NDArray[np.float32]) -> NDArray[Any]:
        """Return `readings` as the inputs of `core_program`."""
        return self.quantized.quantize(readings) if self.quantized else readings

    def get_core_tables(self) -> dict[Node, NDArray[Any]]:
        """Return the weights for each table of `core_program`."""
        return dict(zip(self.core_program.weights, self.get_tables().values(), strict=True))

    def get_tables(self) -> dict[Node, NDArray[Any]]:
        """Return the weights for each table of `program`, in that table's type."""
        return {
            table: values.astype(table.type) for table, values in split_by_table(self.program, self.weights).items()
        }

    def get_real_tables(self) -> dict[str, Floats]:
        """Return the dequantized weights by table name."""
        real_weights = self.weights * self.quantized.weight_resolutions if self.quantized else self.weights
        return {table.name: values for table, values in split_by_table(self.program, real_weights).items()}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the contract, the weights and the Program. It does not depend on the spec or the provenance."""
        return hashlib.sha256(json.dumps(self._executable_fields).encode()).hexdigest()[:16]

    @functools.cached_property
    def _executable_fields(self) -> dict[str, Any]:
        return {
            "contract": self.contract.to_json(),
            "weights": {
                table.name: list(map(encode_number, values.tolist())) for table, values in self.get_tables().items()
            },
            **({"fixed": self.quantized.to_json()} if self.quantized else {"program": dump_program(self.program)}),
        }

    def save(self, path: Path) -> None:
        header = {"format": FORMAT, "version": FORMAT_VERSION, "spec": self.spec, "provenance": self.provenance}
        entries = (
            f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (header | self._executable_fields).items()
        )
        write_atomically(path, "{\n" + ",\n".join(entries) + "\n}\n")

    @classmethod
    def load(cls, path: Path) -> Controller:
        """Return the controller stored at `path`. Raise InputError if the file is damaged or of a newer format."""
        content = read_limited(path, MAX_FILE_BYTES)
        try:
            stored = JsonNode(json.loads(content))
            if stored.as_dict().get("format") != FORMAT:
                raise InputError("it is not a controller file")
            if (version := stored.get_field("version").as_int()) == FORMAT_VERSION:
                return cls._from_json(stored)
            if version < FORMAT_VERSION:
                raise InputError(f"there is no format version {version}")
        except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
            cause = f"it is not valid JSON ({error})" if isinstance(error, json.JSONDecodeError) else str(error)
            raise InputError(
                f"{path} is damaged: {cause.rstrip('.')}. Restore it from a copy, or train again."
            ) from error
        raise InputError(
            f"{path} has format version {version}, and this evoctl knows {FORMAT_VERSION}. Upgrade evoctl."
        )

    @classmethod
    def _from_json(cls, stored: JsonNode) -> Controller:
        contract = Contract.from_json(stored.get_field("contract"))
        fields = stored.get_fields()
        if "fixed" not in fields and "program" not in fields:
            raise InputError("it has no 'program', nor the 'fixed' of an integer controller")
        quantized = QuantizedProgram.from_json(fields["fixed"], contract) if "fixed" in fields else None
        program = quantized.create_float_program(contract) if quantized else load_program(fields["program"])
        tables = (
            stored.get_field("weights").get_field(table.name).iter_items(table.length) for table in program.weights
        )
        weights = np.array([weight.as_float() for table in tables for weight in table])
        return cls(
            stored.get_field("spec").as_str(),
            contract,
            program,
            weights,
            stored.get_field("provenance").as_dict(),
            quantized,
        )
