"""The recorder intercepts the tensor operations of one real run and writes them down."""

import ctypes
from collections.abc import Container
from itertools import zip_longest
from typing import Any, NoReturn

import torch
from torch import Tensor

from raybench.lanes import compat
from raybench.lanes.compat import paused
from raybench.lanes.ir import FIRST_SLOT, Kept, Number, Operation, Stage, Stream, View, dense_strides
from raybench.lanes.refusal import Refused, users_line
from raybench.lanes.run_inputs import InputKey, RunInputs
from raybench.lanes.run_state import StatePath
from raybench.lanes.size_limits import MOST_BYTES, check_operations
from raybench.lanes.trace.operations import (
    INDEX,
    LISTS,
    OperationFacts,
    OperationKind,
    facts_of,
    has_mask,
    tensors_among,
)
from raybench.lanes.trace.randomness import GeneratorWatch
from raybench.lanes.trace.recording import KEPT, Buffer, Place, Recording, Segment
from raybench.lanes.trace.symbols import Symbol
from raybench.training.arithmetic import count
from raybench.training.failures import summary
from raybench.training.torch_compat import DispatchMode

COMPUTES, COMPOSITE, FOREIGN = OperationKind.COMPUTES, OperationKind.COMPOSITE, OperationKind.FOREIGN
VIEW = OperationKind.VIEW
PLAIN = frozenset({Tensor, torch.nn.Parameter})
NOT_TENSORS = frozenset({int, float, bool, list, tuple, type(None)})
BLANK = Buffer(0, None)
"""Marks memory that holds nothing yet."""
CONSTANT = Buffer(0, None)

_new = tuple.__new__
"""Makes a named tuple in a third of the time that its class takes."""
_NUMBERS: dict[tuple[int, bool], Number] = {}


class Recorder(DispatchMode):
    """A dispatch mode that runs each of torch's operations and adds it to a `Recording`.

    A tensor is *live* if it can differ between runs, because it follows from the data, a knob or a random
    draw. Only operations on live tensors are recorded. Any other tensor is a constant, and its bytes are
    copied into the recording when it is used.
    """

    def __init__(
        self, inputs: RunInputs, device: torch.device, has_rule: Container[str], *, may_repeat: bool = False
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.device = device
        self.recording = Recording()
        self.formulas = self.recording.formulas
        self.watch = GeneratorWatch(device)
        self.refusal: Refused | None = None
        """Kept, in case the user's code catches it."""
        self.closed = False
        self.stage = Stage.ALWAYS
        self._has_rule = has_rule
        self._facts: dict[int, OperationFacts] = {}
        self._owner = object()
        self._on_gpu = device.type != "cpu"
        self.may_repeat = may_repeat
        """Whether a backward pass may be copied from an earlier step, instead of being made."""
        self.has_trained = self.has_repeated = self.needs_values = False
        self.hides_a_change = False
        """Whether this segment has done something, unrecorded, that could change its backward pass."""
        self.first_node = compat.next_node_number()
        self.operations: list[Operation] = []
        """Those of this segment so far, as are its `slots` and its `numbers`."""
        self.slots: dict[tuple[Buffer, int], int] = {}
        self.numbers: list[Any] = []
        self._last_form: tuple[list[Operation], int] | None = None
        self._places: dict[int, list[Place]] = {}
        """By form, the places of its last segment."""
        self._state: dict[StatePath, tuple[Buffer, View]] = {}
        self.segment = self._recorded = self._stored = self._constant_bytes = 0

    def refuse(self, what: str, line: str | None = None) -> NoReturn:
        self.refusal = self.refusal or Refused(f"{line or users_line()} {what}")
        raise self.refusal

    def reading_values(self) -> None:
        """Note that Python depends on a tensor's value, which is wrong once a backward pass was repeated."""
        if self.has_trained:
            self.may_repeat = False
        if self.has_repeated:
            self.needs_values = True
            raise Refused("the recorded run needs its true values")

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts = self._facts.get(id(operation))
        if facts is None:
            facts = self._facts[id(operation)] = facts_of(operation, self._has_rule)
        kwargs, kind = kwargs or {}, facts.kind
        if types and not PLAIN.issuperset(types):
            self.refuse("uses a subclass of Tensor")
        if kind is VIEW:
            return facts.function(*args, **kwargs)
        if kind is not COMPUTES and kind is not FOREIGN:
            return self._unrecorded(operation, facts, args, kwargs)
        everything = (*args, *kwargs.values()) if kwargs else args
        live = self._any_live(everything)
        if facts.random:
            live = self._is_own_draw(everything, live)
        written = facts.written(args, kwargs) if facts.writes else ()
        if not live:
            for tensor in written:
                _mark(tensor, CONSTANT)
                # A lone integer is a count, such as that of batch normalisation, which autograd never saves.
                self.hides_a_change |= tensor.dtype != torch.int64 or tensor.untyped_storage().nbytes() > 8
            result = facts.function(*args, **kwargs)
            if facts.flops:
                count(facts.flops, args, result)
            return result
        if kind is FOREIGN:
            self.refuse(f"calls {operation}, which is not one of torch's own operations")
        for tensor in written:
            self.make_live(tensor)
        try:
            result = facts.function(*args, **kwargs)
        except Exception as error:
            self.needs_values = self.has_repeated
            # If the user's code catches it, the run goes a way that others may not.
            self.refusal = self.refusal or Refused(f"{users_line()} raised {summary(error)}")
            raise
        if facts.random:
            self.watch.accept_draws()
        if facts.flops:
            count(facts.flops, args, result)
        self._record(facts, args, kwargs, result)
        return result

    def _unrecorded(self, operation: Any, facts: OperationFacts, args: Any, kwargs: dict[str, Any]) -> Any:
        if facts.kind is COMPOSITE:
            with self:
                return compat.call_decomposed(operation, args, kwargs)
        result = facts.function(*args, **kwargs)
        if facts.kind is OperationKind.BLANK:
            _mark(result, BLANK)
        return result

    def _record(self, facts: OperationFacts, args: Any, kwargs: dict[str, Any], returned: Any) -> None:
        results = returned if isinstance(returned, (tuple, list)) else () if returned is None else (returned,)
        seen, views = facts.varying_shape or (facts.name == INDEX and has_mask(args)), []
        for result in results:
            if isinstance(result, Tensor):
                if result.is_meta:
                    return
                result = self._result(result)
            elif result is not None:
                if not isinstance(result, int):
                    self.refuse("turns a tensor into a Python float: keep the tensor, or use .item()")
                seen = True
            views.append(result)
        if seen:
            self.reading_values()
        fields = (
            facts.name,
            self.frozen(args, facts.pointwise),
            tuple(zip(kwargs, self.frozen(kwargs.values()), strict=True)) if kwargs else (),
            tuple(views),
            self._on_gpu and all(tensor.is_cpu for tensor in tensors_among((args, results))),
            users_line() if seen else "",
        )
        self.operations.append(_new(Operation, fields))

    def _any_live(self, items: Any) -> bool:
        for item in items:
            if (
                self.is_live(item)
                if isinstance(item, Tensor)
                else type(item) in LISTS and self._any_live(item)
            ):
                return True
        return False

    def _is_own_draw(self, arguments: tuple[Any, ...], live: bool) -> bool:
        """Whether a draw comes from one of the run's streams. Any other generator gives constants."""
        if self.watch.torch_was_reseeded():
            self.refuse("draws after setting the state of torch's generator")
        generator = next((item for item in arguments if isinstance(item, torch.Generator)), None)
        if generator is None or self.watch.knows(generator):
            return True
        if live:
            self.refuse("draws from a generator of its own instead of run.generator")
        return False

    def is_live(self, tensor: Tensor) -> bool:
        if tensor.layout is not torch.strided or tensor.is_nested:
            self.refuse("uses a sparse or nested tensor")
        buffer = getattr(tensor.untyped_storage(), "lane_buffer", CONSTANT)
        if buffer.owner is None:
            return False
        if buffer.owner is not self._owner:
            self.refuse("uses a tensor that an earlier run left behind")
        return True

    def make_live(self, tensor: Tensor) -> None:
        """Give each run its own copy of a constant that is about to be written to."""
        storage: Any = tensor.untyped_storage()
        if self.is_live(tensor):
            storage.lane_buffer.written = True
            return
        if getattr(storage, "lane_buffer", CONSTANT) is BLANK or not storage.nbytes():
            self._result(tensor)
            return
        whole = tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
        source = self.view(whole)
        self.operations.append(Operation("clone.default", (source,), (), (self._result(whole),)))

    def _result(self, tensor: Tensor) -> View:
        if tensor.layout is not torch.strided or tensor.is_complex():
            self.refuse("makes a sparse or complex tensor")
        storage: Any = tensor.untyped_storage()
        buffer = getattr(storage, "lane_buffer", CONSTANT)
        if buffer.owner is None:
            buffer = storage.lane_buffer = Buffer(storage.nbytes(), self._owner, self.segment)
        else:
            # An `out` argument may have grown.
            buffer.size = max(buffer.size, storage.nbytes())
        return self.view(tensor, buffer)

    def view(self, tensor: Any, buffer: Buffer | None = None) -> View:
        dtype, offset = tensor.dtype, tensor.storage_offset()
        offset = offset and offset * dtype.itemsize
        if buffer is None:
            buffer = getattr(tensor.untyped_storage(), "lane_buffer", CONSTANT)
        if buffer.owner is not self._owner and not self.is_live(tensor):
            buffer, offset = self._constant(tensor), 0
        # An older buffer's offset goes into the call's table, so that steps on different slices look alike.
        place, offset = ((buffer, 0), offset) if buffer.born == self.segment else ((buffer, offset), 0)
        return _new(
            View, (self.slots.get(place) or self._slot(place), offset, tensor.shape, tensor.stride(), dtype)
        )

    def _slot(self, place: tuple[Buffer, int]) -> int:
        self.slots[place] = slot = FIRST_SLOT + len(self.slots)
        buffer = place[0]
        if buffer.born == self.segment:
            buffer.slot = slot
        elif 0 <= buffer.born == buffer.last_use:
            self.recording.lasting.append(buffer)
        buffer.last_use = self.segment
        return slot

    def _constant(self, tensor: Tensor) -> Buffer:
        if tensor.is_complex():
            self.refuse("uses complex numbers")
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        span = span if tensor.numel() else 0
        on_host = tensor if tensor.is_cpu else tensor.as_strided((span,), (1,)).cpu()
        data = ctypes.string_at(on_host.data_ptr(), span * tensor.itemsize) if span else b""
        if data not in self.recording.constants:
            self._constant_bytes += len(data)
            if self._constant_bytes > MOST_BYTES:
                self.refuse("makes too many large constants")
            self.recording.constants[data] = Buffer(len(data), self._owner, is_constant=True)
        return self.recording.constants[data]

    def frozen(self, items: Any, whole_numbers_vary: bool = False) -> tuple[Any, ...]:
        """Replace tensors, numbers and generators by placeholders, so that repeated steps compare equal."""
        out = []
        for item in items:
            kind = type(item)
            # `isinstance` is slow to say no for this class.
            if kind in PLAIN or (kind not in NOT_TENSORS and isinstance(item, Tensor)):
                item = self.view(item)
            elif (
                kind is float or kind is Symbol or (whole_numbers_vary and kind is int and abs(item) < 2**53)
            ):
                key = (len(self.numbers), kind is int)
                self.numbers.append(item)
                item = _NUMBERS.get(key) or _NUMBERS.setdefault(key, Number(*key))
            elif kind in LISTS:
                item = self.frozen(item)
            elif kind is torch.Generator:
                item = Stream.OWN if self.watch.is_own(item) else None
            out.append(item)
        return tuple(out)

    def note(self, name: str, **arguments: Any) -> None:
        """Record something that is not an operation of torch's."""
        self.operations.append(
            Operation(name, (), tuple(zip(arguments, self.frozen(arguments.values()), strict=True)))
        )

    def repeat(
        self, operations: list[Operation], numbers: list[Any], like: list[Buffer]
    ) -> dict[int, Buffer]:
        """Go on to where an earlier segment stood after its backward pass. Return the new slots' buffers."""
        self.operations, self.has_repeated = operations, True
        self.numbers += numbers
        buffers = (old if old.is_constant else Buffer(old.size, self._owner, self.segment) for old in like)
        return {self._slot((buffer, 0)): buffer for buffer in buffers}

    def input(self, source: InputKey) -> Tensor:
        """Return a live copy of one of the run's input tensors."""
        with paused():
            tensor = self.inputs[source].detach().clone()
        storage: Any = tensor.untyped_storage()
        storage.lane_buffer = Buffer(storage.nbytes(), self._owner)
        view = View(0, 0, tuple(tensor.shape), tensor.stride(), tensor.dtype)
        self.recording.inputs.append((source, storage.lane_buffer, view))
        return tensor

    def order(self, epoch: int, order: Tensor) -> Tensor:
        """Make an epoch's order live. Each lane draws its own when it gets here, and holds no others."""
        if self.operations:
            self.cut()
        (frozen,) = self.frozen([epoch], True)
        arguments = (("epoch", frozen),)
        self.operations.append(Operation("draw_order", (), arguments, (self._result(order),)))
        # In a segment of its own, it leaves the first step of an epoch with the form of the others.
        self.cut()
        return order

    def scalar(self, symbol: Symbol, dtype: torch.dtype) -> Tensor:
        with paused():
            tensor = torch.scalar_tensor(symbol.value, dtype=dtype, device=self.device)
        self.operations.append(
            Operation(
                "scalar_tensor.default", self.frozen([symbol]), (("dtype", dtype),), (self._result(tensor),)
            )
        )
        return tensor

    def keep(self, tensor: Tensor, dtype: torch.dtype) -> Kept:
        """Copy a tensor to where it can be read when the run ends."""
        kept = Kept(self.recording.kept_bytes, tuple(tensor.shape), dtype)
        size = tensor.numel() * dtype.itemsize
        self.recording.kept_bytes += size + -size % 8 or 8
        with paused():
            source = self.view(tensor)
        self.slots[KEPT, kept.offset] = slot = FIRST_SLOT + len(self.slots)
        result = View(slot, 0, kept.shape, dense_strides(kept.shape), dtype)
        self.operations.append(Operation(compat.CAST, (source,), (("dtype", dtype),), (result,)))
        return kept

    def note_state(self, state: dict[StatePath, Any]) -> None:
        """Write down where the live tensors of a run's state lie."""
        places = {}
        for path, value in state.items():
            tensor: Any = value.tensor if type(value) is Symbol else value
            if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
                continue
            buffer = getattr(tensor.untyped_storage(), "lane_buffer", CONSTANT)
            # An expanded tensor cannot be written to.
            if buffer.owner is self._owner and buffer.born >= 0 and 0 not in tensor.stride():
                offset = tensor.storage_offset() * tensor.itemsize
                places[path] = buffer, View(0, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)
        before, self._state = self._state, places
        changed = [path for path in {**before, **places} if before.get(path) != places.get(path)]
        self.recording.states.append({path: places.get(path) for path in changed})

    def cut(self) -> None:
        """End a segment."""
        recording, form = self.recording, self._form()
        self._recorded += len(self.operations)
        try:
            check_operations(self._recorded, self._stored)
        except Refused as refusal:
            self.refusal = self.refusal or refusal
            raise
        places = [place[0].size if place[0].born == self.segment else place for place in self.slots]
        pairs = enumerate(zip_longest(places, self._places.get(form, ())), FIRST_SLOT)
        changes = tuple([(slot, place) for slot, (place, before) in pairs if place != before])
        self._places[form] = places
        recording.segments.append(Segment(form, changes, len(self.numbers), self.stage))
        recording.numbers.extend([n.value if type(n) is Symbol else n for n in self.numbers])
        recording.number_formulas.extend([n.formula if type(n) is Symbol else -1 for n in self.numbers])
        self.operations, self.slots, self.numbers = [], {}, []
        self.segment += 1
        self.hides_a_change, self.first_node = False, compat.next_node_number()

    def _form(self) -> int:
        """Return the form of the pending operations. It is usually the last segment's, which saves a hash."""
        if not self._last_form or self._last_form[0] != self.operations:
            forms, known = self.recording.forms, len(self.recording.forms)
            self._last_form = self.operations, forms.setdefault(tuple(self.operations), known)
            self._stored += len(self.operations) * (len(forms) - known)
        return self._last_form[1]


def _mark(tensor: Any, buffer: Buffer) -> None:
    tensor.untyped_storage().lane_buffer = buffer
