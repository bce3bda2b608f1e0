"""Remembers what loading put on the device, so that it can be overwritten or freed later.

No layer has code for that. An update builds the model again, with each upload and each packing
directed to the tensor that the same call made the first time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Dense, Weight

if TYPE_CHECKING:
    from whimbrel.layers.scope import Scope

T = TypeVar("T")

Role = Literal["model", "own draft", "other draft"]
"""What a build loads. A draft is the model's own if it comes from the same checkpoint."""

Hook = tuple[object, str, Callable[..., Any]]
"""An object, a method's name, and a function that gets that method and the call's arguments."""

MatrixKey = tuple[str, int | None]
"""A module's name and, in a stack, an expert's index."""


class Part(NamedTuple):
    """What must stay the same about one of the weights that were packed together."""

    shape: tuple[int, int]
    format: object
    has_bias: bool

    @classmethod
    def of(cls, weight: Weight) -> "Part":
        format = Dense if isinstance(weight, Dense) else weight.kind
        return cls(weight.shape, format, weight.bias is not None)


@dataclass(eq=False)
class Entry:
    """One result of loading: an uploaded tensor, packed weights, or a constant."""

    kind: Literal["tensor", "packed", "constant"]
    value: Any
    parts: list[Part] = field(default_factory=list)  # of packed weights, over all experts
    assign: Callable[[Any], object] | None = None  # gives the layer a new constant
    dropped: set[int] = field(default_factory=set)  # the parts that have no values now


class Build(NamedTuple):
    function: Callable[["Scope"], object]
    scope: "Scope"
    role: Role
    entries: list[Entry]
    built: object


@dataclass(eq=False)
class Journal:
    """The builds of one engine, and the small values that they read from the checkpoint."""

    builds: list[Build] = field(default_factory=list)
    arrays: dict[str, Array] = field(default_factory=dict)  # norms and the like, by name
    biases: dict[MatrixKey, Array] = field(default_factory=dict)
    kinds: dict[str, object] = field(default_factory=dict)  # of each module's matrix
    tied_heads: dict[str, str] = field(default_factory=dict)  # by the embedding that they share
    own_heads: set[str] = field(default_factory=set)  # which were loaded as matrices of their own

    def constant(self, value: T, assign: Callable[[T], object]) -> None:
        """Declare a number that a layer took from its weights. `assign` gives it a new one."""

    def build(self, function: Callable[["Scope"], T], scope: "Scope", role: Role = "model") -> T:
        """Call `function(scope)`, and record what it reads and loads."""
        entries: list[Entry] = []

        def upload(original: Callable[[Array], Any], array: Array) -> Any:
            entries.append(Entry("tensor", original(array)))
            return entries[-1].value

        def pack(original: Callable[..., Any], matrices: Iterable[Sequence[Weight]], _: Any) -> Any:
            parts: list[Part] = []

            def noted() -> Iterator[Sequence[Weight]]:
                for weights in matrices:
                    parts.extend(map(Part.of, weights))
                    yield weights

            entries.append(Entry("packed", original(noted()), parts))
            return entries[-1].value

        def constant(_: object, value: object, assign: Callable[[Any], object]) -> None:
            entries.append(Entry("constant", value, assign=assign))

        files, read_matrix = scope.checkpoint, partial(self._read_matrix, role)
        with (
            intercepting(
                [(files, name, self._read_array) for name in ("array", "vector", "ids")]
                + [(files, name, read_matrix) for name in ("matrix", "stacked")]
            ),
            intercepting(loading_hooks(scope, upload, pack, constant)),
        ):
            built = function(scope)
        self.builds.append(Build(function, scope, role, entries, built))
        return built

    def note_bias(self, key: MatrixKey, weight: Weight, rows: int) -> None:
        # A quantised format may return a shard of the rows, or sort those of a stack.
        is_as_stored = weight.shape[0] == rows and (isinstance(weight, Dense) or key[1] is None)
        if weight.bias is not None and is_as_stored:
            self.biases[key] = weight.bias.copy()
        else:
            self.biases.pop(key, None)

    def _read_array(self, read: Callable[..., Array], name: str, shape: object) -> Array:
        array = read(name, shape)
        self.arrays[name] = array.copy()
        return array

    def _read_matrix(
        self,
        role: Role,
        read: Callable[..., Any],
        module: str,
        rows: int,
        columns: int,
        *place: tuple[int, int],
        **options: Any,
    ) -> Weight:
        again = partial(read, module, rows, columns, *place, **options)
        weight: Weight = again()
        self.kinds[module] = weight.kind
        self.note_bias((module, place[0][0] if place else None), weight, rows)
        if role == "model" and isinstance(weight, Dense):  # so that its rounding can be put off
            return weight.read_by(lambda: again().values)
        return weight


def loading_hooks(
    scope: "Scope",
    upload: Callable[..., Any],
    pack: Callable[..., Any],
    constant: Callable[..., None],
) -> list[Hook]:
    """Hook every way in which a build keeps something.

    `pack` serves all three packing ops. It gets a function of the matrices, the matrices, and
    their quantisation.
    """

    def one(original: Callable[..., Any], parts: Sequence[Weight], **options: Any) -> Any:
        scheme = options.get("quantization")
        return pack(lambda matrices: original(*matrices, **options), [parts], scheme)

    def stack(original: Callable[..., Any], count: int, matrices: Any, **options: Any) -> Any:
        return pack(partial(original, count, **options), matrices, options.get("quantization"))

    return [
        (scope.ops, "upload", upload),
        (scope.ops.linear, "pack", one),
        (scope.ops.linear, "pack_stack", stack),
        (scope.ops.moe, "pack_experts", stack),
        (scope.journal, "constant", constant),
    ]


@contextmanager
def intercepting(hooks: Sequence[Hook]) -> Iterator[None]:
    """Send calls of these methods to their hooks, except for calls from within a hook."""
    is_inside = False

    def call(hook: Callable[..., Any], method: Callable[..., Any], *args: Any, **more: Any) -> Any:
        nonlocal is_inside
        if is_inside:
            return method(*args, **more)
        is_inside = True
        try:
            return hook(method, *args, **more)
        finally:
            is_inside = False

    for owner, name, hook in hooks:
        setattr(owner, name, partial(call, hook, getattr(owner, name)))
    try:
        yield
    finally:
        for owner, name, _ in hooks:
            delattr(owner, name)
