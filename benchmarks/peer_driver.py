"""Runs one model in one peer, inside the peer's own Python, which may be an emulated one.

Takes its task as JSON, and prints its report as JSON. Asked to count, it marks one inference for edgepack's
QEMU plugin. Otherwise it times the inferences.
"""

import contextlib
import ctypes
import gc
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

Task = dict[str, Any]
Infer = Callable[[], Iterable[Any]]
"""Gives the outputs, as buffers of float32."""

WARM_UP_S = 0.3  # as edgepack's programs have, in which a governor raises the clock

report: dict[str, Any] = {}


def load_ncnn(task: Task, data: bytearray) -> Infer:
    ncnn = import_module("ncnn")

    net = ncnn.Net()
    options = net.opt
    options.num_threads = task["threads"]
    options.use_vulkan_compute = options.use_bf16_storage = False
    fp16 = task["precision"] != "fp32"  # ncnn's default, also for the float layers of an int8 model
    options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = fp16
    weights = task["weights"] or ncnn.DataReaderFromEmpty()
    if net.load_param(task["model"]) != 0 or net.load_model(weights) != 0:
        sys.exit(f"ncnn cannot load {task['model']}")
    values = memoryview(data).cast("f", task["shape"][1:])
    source = ncnn.Mat(values).clone()
    input_name, output_names = net.input_names()[0], sorted(net.output_names())

    def infer() -> Iterable[Any]:
        with net.create_extractor() as extractor:
            extractor.input(input_name, source)
            return [extractor.extract(name)[1] for name in output_names]

    return infer


def load_onnxruntime(task: Task, data: bytearray) -> Infer:
    numpy, onnxruntime = import_module("numpy"), import_module("onnxruntime")

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = task["threads"]
    session = onnxruntime.InferenceSession(task["model"], options, providers=["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: numpy.frombuffer(data, "f4").reshape(task["shape"])}
    return lambda: session.run(None, feed)


def load_litert(task: Task, data: bytearray) -> Infer:
    numpy = import_module("numpy")
    package = "tflite_runtime" if sys.maxsize < 2**32 else "ai_edge_litert"

    interpreter = import_module(f"{package}.interpreter").Interpreter(
        task["model"], num_threads=task["threads"]
    )
    interpreter.allocate_tensors()
    (source,) = interpreter.get_input_details()
    values, (scale, zero) = numpy.frombuffer(data, "f4").reshape(source["shape"]), source["quantization"]
    if scale:
        limits = numpy.iinfo(source["dtype"])
        values = (values / scale + zero).round().clip(limits.min, limits.max)
    interpreter.set_tensor(source["index"], values.astype(source["dtype"]))
    outputs = {output["index"]: output["quantization"] for output in interpreter.get_output_details()}
    report["outside_xnnpack"] = not any(
        source["index"] in node["inputs"] and set(outputs) == set(node["outputs"])
        for node in interpreter._get_ops_details()
        if node["op_name"] == "DELEGATE"
    )

    def as_floats(index: int) -> Any:
        scale, zero = outputs[index]
        return (interpreter.get_tensor(index).astype("f4") - zero) * (scale or 1)

    def infer() -> Iterable[Any]:
        interpreter.invoke()
        return map(as_floats, outputs)  # lazily, so that the copies are not counted

    return infer


def load_mnn(task: Task, data: bytearray) -> Infer:
    numpy, mnn = import_module("numpy"), import_module("MNN")

    # Low precision is fp16 where the core has it. Low memory keeps int8 weights as they are.
    settings = {"backend": 0, "numThread": task["threads"], "memory": 2 * (task["precision"] == "int8")}
    settings["precision"] = "high" if task["precision"] == "fp32" else "low"
    manager = mnn.nn.create_runtime_manager((settings,))
    module = mnn.nn.load_module_from_file(task["model"], [], [], runtime_manager=manager, shape_mutable=False)
    source = mnn.expr.const(numpy.frombuffer(data, "f4"), task["shape"], mnn.expr.NCHW)

    names = module.get_info()["outputNames"]
    order = sorted(range(len(names)), key=names.__getitem__)

    def infer(manager: Any = manager) -> Iterable[Any]:  # The module does not keep its manager alive.
        outputs = module.forward([source])
        return (floats(mnn.expr.convert(outputs[index], mnn.expr.NCHW)) for index in order)

    def floats(output: Any) -> Any:
        return output.read().copy()

    return infer


def load_xnnpack(task: Task, data: bytearray) -> Infer:
    """Debian's library, given the calls that `write_xnnpack` lists."""
    library, model = ctypes.CDLL("libXNNPACK.so.0"), json.loads(Path(task["model"]).read_text())
    constants = ctypes.create_string_buffer(Path(task["weights"]).read_bytes())

    def argument(value: Any) -> Any:
        if isinstance(value, list):
            return (ctypes.c_size_t * len(value))(*value)
        if isinstance(value, dict):
            return ctypes.byref(constants, value["at"])
        return ctypes.c_float(value) if isinstance(value, float) else value

    def call(name: str, *arguments: Any) -> None:
        words = [ctypes.c_size_t(each) if isinstance(each, int) else argument(each) for each in arguments]
        if status := getattr(library, f"xnn_{name}")(*words):
            sys.exit(f"xnn_{name} failed with status {status}")

    subgraph, runtime = ctypes.c_void_p(), ctypes.c_void_p()
    call("initialize", None)
    call("create_subgraph", model["values"], 0, ctypes.byref(subgraph))
    for name, *arguments in model["calls"]:
        call(f"define_{name}", subgraph, *arguments)
    library.pthreadpool_create.restype = ctypes.c_size_t
    pool = library.pthreadpool_create(task["threads"]) if task["threads"] > 1 else None
    call("create_runtime_v2", subgraph, pool, 0, ctypes.byref(runtime))
    # Kernels may read a little beyond their input.
    buffers = [ctypes.create_string_buffer(bytes(data), len(data) + 64)]
    buffers += [(ctypes.c_float * size)() for size in model["externals"][1:]]
    pairs = [word for index, buffer in enumerate(buffers) for word in (index, ctypes.addressof(buffer))]
    call("setup_runtime", runtime, len(buffers), pairs)

    def infer() -> Iterable[Any]:
        call("invoke_runtime", runtime)
        return buffers[1:]

    return infer


def mark(which: int) -> None:
    with contextlib.suppress(OSError):
        os.close(which)


def count(task: Task, infer: Infer) -> Iterable[Any]:
    start, boundary, stop = task["marks"]
    mark(start)
    for _ in range(task["warmup"]):
        infer()
    mark(boundary)
    outputs = infer()
    mark(boundary)
    mark(stop)
    return outputs


def measure(task: Task, infer: Infer) -> Iterable[Any]:
    warm, done, samples = time.perf_counter() + WARM_UP_S * bool(task["warmup"]), 0, []
    while done < task["warmup"] or time.perf_counter() < warm:
        infer()
        done += 1
    for _ in range(task["runs"]):
        start = time.perf_counter()
        outputs = infer()
        samples.append((time.perf_counter() - start) * 1e3)
    report["samples_ms"] = samples
    return outputs


def main() -> None:
    task = json.loads(sys.argv[1])
    if task["cpus"]:
        os.sched_setaffinity(0, task["cpus"])
    loaders = {
        "ncnn": load_ncnn,
        "onnxruntime": load_onnxruntime,
        "litert": load_litert,
        "xnnpack": load_xnnpack,
        "mnn": load_mnn,
    }
    infer = loaders[task["peer"]](task, bytearray(Path(task["input"]).read_bytes()))
    gc.disable()
    outputs = (count if task["marks"] else measure)(task, infer)
    Path(task["output"]).write_bytes(b"".join(memoryview(each).tobytes() for each in outputs))
    print(json.dumps(report))


if __name__ == "__main__":
    main()
