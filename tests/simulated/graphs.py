"""What a CUDA graph does: the same operations on the same memory, with no Python between."""

import weakref
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten


class Memory:
    """A storage, which a recording knows by its address and doesn't keep alive."""

    def __init__(self, storage, pool):
        self.original, self.size = weakref.ref(storage), storage.nbytes()
        self.pool = pool
        """The pool that it came from, if it was allocated in a capture."""

    def storage(self):
        if (found := self.original()) is not None:
            return found
        assert self.pool is not None, "A recording uses memory that has been freed."
        if self not in self.pool:
            self.pool[self] = torch.UntypedStorage(self.size).fill_(0xFF)  # NaN, or -1
        return self.pool[self]


@dataclass
class Address:
    memory: Memory
    dtype: torch.dtype
    layout: tuple

    def tensor(self):
        return torch.empty(0, dtype=self.dtype).set_(self.memory.storage(), *self.layout)


def _memory(storage, pool=None):
    if not hasattr(storage, "known_as"):
        storage.known_as = Memory(storage, pool)
    return storage.known_as


def _address(x):
    return Address(_memory(x.untyped_storage()), x.dtype, (x.storage_offset(), x.shape, x.stride()))


class Graph(TorchDispatchMode):
    """Captures while it is entered. It then undoes the work, as a capture runs nothing."""

    def __init__(self, pool):
        super().__init__()
        self._pool, self._steps, self._made, self._before = pool, [], {}, {}

    def __enter__(self):
        self._generator = torch.get_rng_state()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        torch.set_rng_state(self._generator)
        for storage, values in self._before.values():
            storage.copy_(values)
        self._before.clear()
        # Indices keep their values, so that a backward pass can still be captured.
        for memory, dtype in self._made.items():
            if dtype.is_floating_point and (storage := memory.original()) is not None:
                storage.fill_(0xFF)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation is aten.lift_fresh.default:  # A number from Python, which is baked in.
            self._before[id(args[0])] = args[0].untyped_storage(), args[0].untyped_storage().clone()
            self._steps.append((lambda kept: None, [args[0]], {}, []))
        names = (argument.name for argument in operation._schema.arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        for argument in operation._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                for x in filter(torch.is_tensor, tree_leaves(given.get(argument.name))):
                    memory = _memory(storage := x.untyped_storage())
                    if memory not in self._made and memory not in self._before:
                        self._before[memory] = storage, storage.clone()
        arguments = tree_map_only(torch.Tensor, _address, (args, kwargs))
        result, outputs = operation(*args, **kwargs), []
        for x in tree_leaves(result):
            is_new = torch.is_tensor(x) and not hasattr(x.untyped_storage(), "known_as")
            if is_new:
                self._made[_memory(x.untyped_storage(), self._pool)] = x.dtype
            outputs.append(_address(x) if is_new else None)
        changes_values = (
            operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags
        )
        if any(outputs) or changes_values:
            self._steps.append((operation, *arguments, outputs))
        return result

    def replay(self):
        leaves = tree_leaves([step[1:] for step in self._steps])
        used = {x.memory for x in leaves if isinstance(x, Address)}
        # What another recording of the pool left in freed memory may now be overwritten.
        for memory in self._pool.keys() - used:
            del self._pool[memory]
        with torch.no_grad():
            for operation, *arguments, outputs in self._steps:
                args, kwargs = tree_map(
                    lambda x: x.tensor() if isinstance(x, Address) else x, arguments
                )
                results = tree_leaves(operation(*args, **kwargs))
                for output, result in zip(outputs, results, strict=False):
                    if output:
                        output.tensor().copy_(result)
