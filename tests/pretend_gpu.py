"""A pretend GPU on the CPU: the real GPU operators, CUDA graphs that freeze, and counts of what a step asks for.

    with pretend_gpu.installed() as gpu:
        model = tiny.model("hybrid")  # its backend is "cuda" now
        ...
        with gpu.counting() as counts:
            model.step({0: [1]})
        counts.launches, counts.read_backs

Triton's interpreter is too slow for whole models. So each kernel's launch is only counted, and a twin in PyTorch gives
its operator's result. It shows nothing of timing, races, or the errors of a real capture.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
import types
import warnings
import weakref
from unittest import mock

import pretend_kernels
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from litcache.caches.storage import Storage
from litcache.ops import gpu as gpu_operators
from litcache.ops.gpu import launch
from litcache.runtime import executor

# The operators that wait for the device, and those that launch nothing.
READ_BACKS = {"_local_scalar_dense", "nonzero", "_unique2", "equal", "masked_select", "is_nonzero"}
FREE = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "lift_fresh", "set_", "promote_types"}


@dataclasses.dataclass
class Counts:
    """What the host asked of the device. A replay counts all the launches in its graph."""

    kernels: collections.Counter = dataclasses.field(default_factory=collections.Counter)  # PyTorch's and Triton's
    eager_launches: int = 0  # those outside graphs, for each of which Python ran
    read_backs: int = 0
    uploads: int = 0
    collectives: int = 0
    captures: int = 0
    replays: int = 0

    @property
    def launches(self):
        return self.kernels.total()


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_on_host(tensor):
    return isinstance(tensor, torch.Tensor) and vars(tensor).get("is_on_host", False)


def on_host(tensor):
    tensor.is_on_host = True
    return tensor


def poison(tree):
    """Stands for memory that nothing has written yet."""
    with _disable_current_modes():
        for tensor in tensors_in(tree):
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


class Watching(TorchDispatchMode):
    """Tells the pretend GPU of each of PyTorch's operators."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, function, classes, arguments=(), options=None):
        with _disable_current_modes():  # so that it is seen once, even if a capture begins while counting
            return self.gpu.dispatch(function, arguments, options or {})


class FrozenGraph:
    """Stands in for `torch.cuda.CUDAGraph`. It replays the same operators on the same tensors with the same scalars."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.tape = []  # of functions, each with the tensors that its result goes into
        self.counts = Counts()

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.siblings = pool or weakref.WeakSet()
        self.siblings.add(self)
        self.watching = Watching(self.gpu).__enter__()
        self.gpu.thread.graph = self

    def capture_end(self):
        self.gpu.thread.graph = None
        self.watching.__exit__(None, None, None)
        self.gpu.counts.captures += 1

    def pool(self):
        return self.siblings

    def replay(self):
        counts = self.gpu.counts
        counts.replays += 1
        counts.kernels += self.counts.kernels
        counts.collectives += self.counts.collectives
        if not self.gpu.computes:
            return
        with self.gpu.unseen():
            for other in set(self.siblings) - {self}:  # they share memory, so what those gave may be overwritten
                poison([results for _, results in other.tape[-1:]])
            for function, results in self.tape:
                write_results(function, results)


def write_results(function, results):
    """Calls the function, and copies what it gives into these tensors."""
    given = function()
    for work in tree_leaves(given):
        if isinstance(work, torch.ScriptObject):  # a collective
            work.wait()
    for target, source in zip(tensors_in(results), tensors_in(given), strict=False):
        if target is not source:
            target.copy_(source)


class PretendGPU:
    """The state of one pretend GPU. If it does not `compute`, kernels and replays are counted but give no values."""

    def __init__(self, patches, computes):
        self.computes = computes
        self.counts = Counts()
        self.thread = threading.local()
        self.twins = pretend_kernels.Twins()
        self._patches = patches

    @contextlib.contextmanager
    def counting(self):
        """Counts what this thread asks for inside the block."""
        self.counts = Counts()
        try:
            with Watching(self):
                yield self.counts
        finally:
            self.counts = Counts()

    def patch(self, owner, name, value, create=False):
        """Replaces an attribute for as long as it is installed."""
        self._patches.enter_context(mock.patch.object(owner, name, value, create=create))

    def add_twin(self, owner, name, twin):
        """Makes `twin` give the values of a function that launches Triton kernels. It gets the same arguments."""
        real = getattr(owner, name)

        @functools.wraps(real)
        def with_twin(*arguments, **options):
            before = getattr(self.thread, "triton_launches", 0)
            results = real(*arguments, **options)
            if getattr(self.thread, "triton_launches", 0) > before and self.computes:
                self.thread.triton_launches = before  # so that a caller's twin runs only for launches of its own
                self.run_or_tape(functools.partial(twin, *arguments, **options), results)
            return results

        self.patch(owner, name, with_twin)

    @property
    def graph(self):
        """The one that this thread is capturing."""
        return getattr(self.thread, "graph", None)

    @contextlib.contextmanager
    def unseen(self):
        """For the pretend GPU's own work, which is neither counted nor captured."""
        before = getattr(self.thread, "is_unseen", False)
        self.thread.is_unseen = True
        try:
            with _disable_current_modes(), torch.no_grad():
                yield
        finally:
            self.thread.is_unseen = before

    def launch(self, name):
        """Counts one kernel."""
        (self.graph or self).counts.kernels[name] += 1
        if self.graph is None:
            self.counts.eager_launches += 1

    def launch_triton(self, name):
        self.thread.triton_launches = getattr(self.thread, "triton_launches", 0) + 1
        self.launch(name)

    def read_back(self, what):
        if getattr(self.thread, "is_unseen", False):
            return
        self._refuse_in_capture(what)
        self.counts.read_backs += 1

    def dispatch(self, function, arguments, options):
        """Counts one of PyTorch's operators, and runs or captures it."""
        name = function.overloadpacket.__name__
        run = functools.partial(function, *arguments, **options)
        if name == "lift_fresh":
            self._refuse_in_capture("a tensor made of the host's data")
        if function.is_view or name in FREE:
            return run()
        if name in READ_BACKS:
            self.read_back(name)
        elif name == "copy_" and is_on_host(arguments[1]):
            self._refuse_in_capture("a copy from the host")
            self.counts.uploads += 1
        elif function.namespace == "c10d":
            (self.graph or self).counts.collectives += 1
        else:
            self.launch(name)
        if self.graph is None:
            return run()
        # A capture computes nothing. An operator that changes no tensor runs all the same, to allocate its result.
        results = options.get("out", arguments[0]) if function._schema.is_mutable else run()
        self.graph.tape.append((run, results))
        return results

    def run_or_tape(self, function, results):
        if self.graph is not None:
            poison(results)
            self.graph.tape.append((function, results))
            return
        with self.unseen():
            write_results(function, results)

    def _refuse_in_capture(self, what):
        if self.graph is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing: {what}")


def _separate_host_from_device(gpu):
    """On a CPU, moving a tensor copies nothing, which would hide a missing upload, and every read-back."""
    from_numpy, tolist, to = torch.from_numpy, torch.Tensor.tolist, torch.Tensor.to

    def copied_from_numpy(array):
        return on_host(from_numpy(array.copy()))

    def cpu(tensor):
        if not is_on_host(tensor):
            gpu.read_back("cpu")
        with gpu.unseen():
            return on_host(tensor.clone())

    def counted_tolist(tensor):
        if not is_on_host(tensor):
            gpu.read_back("tolist")
        return tolist(tensor)

    def moved(tensor, *arguments, **options):
        result = to(tensor, *arguments, **options)
        if result is tensor and is_on_host(tensor):
            gpu.counts.uploads += 1
            return tensor.detach()
        return result

    gpu.patch(torch, "from_numpy", copied_from_numpy)
    gpu.patch(torch.Tensor, "cpu", cpu)
    gpu.patch(torch.Tensor, "tolist", counted_tolist)
    gpu.patch(torch.Tensor, "to", moved)
    gpu.patch(torch.Tensor, "is_cpu", property(is_on_host))  # which keeps activations in 16 bits


def _pretend_cuda(gpu):
    stream = types.SimpleNamespace(wait_stream=lambda other: None)
    gpu.patch(gpu_operators, "operators_for", lambda device, fuses: gpu_operators.GPUOperators(fuses))
    gpu.patch(torch.cuda, "CUDAGraph", functools.partial(FrozenGraph, gpu))
    gpu.patch(torch.cuda, "Stream", lambda device: stream)
    gpu.patch(torch.cuda, "current_stream", lambda: stream)
    gpu.patch(torch.cuda, "stream", contextlib.nullcontext)
    gpu.patch(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, create=True)


def _pretend_kernels(gpu):
    operators = gpu_operators.GPUOperators
    gpu.patch(launch, "launch", lambda kernel, grid, **arguments: gpu.launch_triton(kernel))
    if not gpu.computes:  # what they leave unwritten must at least be finite
        gpu.patch(torch.Tensor, "new_empty", gpu.unseen()(torch.Tensor.new_zeros))
        return
    address = Storage.address

    def noted_address(storage):
        gpu.twins.storages[address(storage)] = storage
        return address(storage)

    def twin_of(name):
        return lambda self, *arguments, **options: getattr(gpu.twins, name)(*arguments, **options)

    gpu.patch(Storage, "address", noted_address)
    for name in (*gpu_operators.STATELESS_KERNELS, *pretend_kernels.TABLE_KERNELS):
        gpu.add_twin(operators, name, twin_of(name))


def _interpret_kernels(gpu):
    """Runs the kernels themselves. The self-check would take minutes on them."""
    real_launch = launch.launch

    def interpreted(kernel, grid, **arguments):
        gpu.launch(kernel)
        gpu.run_or_tape(functools.partial(real_launch, kernel, grid, **arguments), results=())

    gpu.patch(launch, "launch", interpreted)
    gpu.patch(gpu_operators.GPUOperators, "programs", 8)


@contextlib.contextmanager
def installed(computes=True, interprets=False):
    """Inside the block, models on the CPU take the GPU's path. Any warning of a fallback is an error.

    If it `interprets`, Triton must have been imported with TRITON_INTERPRET=1.
    """
    with contextlib.ExitStack() as patches, warnings.catch_warnings():
        warnings.filterwarnings("error", "A (GPU kernel|CUDA graph)")
        gpu = PretendGPU(patches, computes)
        _separate_host_from_device(gpu)
        _pretend_cuda(gpu)
        if interprets:
            _interpret_kernels(gpu)
        else:
            _pretend_kernels(gpu)
        if interprets or not computes:
            gpu.patch(executor, "run_self_check", lambda network, layout, runner: None)
        yield gpu


@contextlib.contextmanager
def as_device(**options):
    """The same, for a test that only needs the name of the device."""
    with installed(**options):
        yield "cpu"
