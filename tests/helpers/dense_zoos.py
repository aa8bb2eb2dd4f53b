"""Adapters whose layouts mix dense modules with LoRA, built without a format reader, and their float64 updates."""

import numpy as np
from safetensors.numpy import save_file

from assets_pkg.compute.tasks import Shard
from assets_pkg.io.adapter import Adapter, AdapterLayout, BaseWeight, DenseModule, LoraModule, Operand, Term
from assets_pkg.io.tensors import read_tensor_index, transpose_tensor

# {module: (d_out, d_in)}. The weight of "conv1d" is stored transposed, and the first full fine-tune froze "wide".
SHAPES = {"tall": (150, 6), "wide": (10, 70), "conv1d": (24, 20), "bias": (30, 1)}
KINDS = ("lora", "full", "lora", "dora", "lora", "loha", "full")


def write_tensors(path, tensors):
    """Write float32 tensors, and return the location of each."""
    save_file({key: np.ascontiguousarray(value, np.float32) for key, value in tensors.items()}, path)
    return {tensor.key: tensor for tensor in read_tensor_index(str(path)).tensors}


def write_dense_zoo(directory):
    """Return one adapter for each of KINDS, and the {module: ΔW} of each."""
    rng = np.random.default_rng(0)

    def draw_values(*shape):
        return rng.standard_normal(shape).astype(np.float32).astype(float)

    def orient_tensor(name, tensor):
        return transpose_tensor(tensor) if name == "conv1d" else tensor

    def orient_values(name, values):
        return values.T if name == "conv1d" else values

    base = {name: draw_values(*shape) for name, shape in SHAPES.items()}
    base_path = directory / "base.safetensors"
    base_tensors = write_tensors(base_path, {name: orient_values(name, values) for name, values in base.items()})
    adapters, updates = [], []
    for index, kind in enumerate(KINDS):
        rank = 2 + index // 4
        values = {}
        for name, (d_out, d_in) in SHAPES.items():
            step = 0 if (index, name) == (1, "wide") else 1e-3
            weight = (base[name] + step * draw_values(d_out, d_in)).astype(np.float32)
            values |= {f"{name}.weight": orient_values(name, weight), f"{name}.magnitude": draw_values(d_out)}
            values |= {f"{name}.{key}": draw_values(rank, d_in) for key in ("a1", "a2")}
            values |= {f"{name}.{key}": draw_values(d_out, rank) for key in ("b1", "b2")}
        file_name = f"{kind}{index}.safetensors"
        tensors = write_tensors(directory / file_name, values)
        modules = {}
        updates.append({})
        for name, shape in SHAPES.items():
            if name == "bias" and kind != "full":
                continue
            base_weight = BaseWeight(str(base_path), "", orient_tensor(name, base_tensors[name]))
            operands = tuple(Operand(tensors[f"{name}.b{number}"], tensors[f"{name}.a{number}"]) for number in "12")
            first, second = (values[f"{name}.b{number}"] @ values[f"{name}.a{number}"] for number in "12")
            match kind:
                case "lora":
                    module, update = LoraModule(operands[0].right, operands[0].left, -1.5), -1.5 * first
                case "loha":
                    module, update = DenseModule(shape, (Term("hadamard", operands, 0.5),), kind), 0.5 * first * second
                case "dora":
                    terms = (Term("hadamard", operands[:1]),)
                    module = DenseModule(shape, terms, kind, magnitude=tensors[f"{name}.magnitude"], base=base_weight)
                    directions = (base[name] + first) / np.linalg.norm(base[name] + first, axis=1, keepdims=True)
                    update = values[f"{name}.magnitude"][:, None] * directions - base[name]
                case "full":
                    terms = (Term("difference", (Operand(orient_tensor(name, tensors[f"{name}.weight"])),)),)
                    module = DenseModule(shape, terms, kind, base=base_weight)
                    update = orient_values(name, values[f"{name}.weight"]) - base[name]
            modules[name] = module
            updates[-1][name] = update
        adapters.append(Adapter(f"{kind}{index}", str(directory), (file_name,), AdapterLayout("peft", modules)))
    return adapters, updates


def create_shard(adapters, memory_bytes=1e9):
    return Shard(tuple(adapters), tuple(sorted(SHAPES)), memory_bytes, None)


def generate_input_roots():
    rng = np.random.default_rng(1)
    return {name: rng.standard_normal((d_in, 3), np.float32) for name, (_, d_in) in SHAPES.items()}


def compute_metric_gram(updates, module_name, metric, roots):
    """Return one module's Gram matrix. A missing module is zeros."""
    matrices = np.array([item.get(module_name, np.zeros(SHAPES[module_name])) for item in updates])
    if metric != "frobenius":
        matrices = matrices @ (matrices.mT if metric == "output" else roots[module_name])
    vectors = matrices.reshape(len(matrices), -1)
    return vectors @ vectors.T
