"""The model as an ONNX graph with a key-value cache, under the names that Transformers.js uses.

The graph is written out, not traced: every axis stays dynamic, one graph serves both the prompt and
the tokens after it, and the tied head is stored once. Shapes are as in model/gpt.py, with P for
the tokens in the cache.
"""

import math
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from elastic_gpt.config.model import ROTARY_BASE
from elastic_gpt.model.architectures import NORM_EPSILON
from elastic_gpt.model.gpt import GPT

OPSET = 17  # the first with LayerNormalization
IR_VERSION = 8  # of the same release; runtimes refuse one that is newer than they are
MASKED = -1e30  # finite, so that the row of a padding token is not all -inf


def build_onnx(model: GPT, *, eight_bit: bool) -> onnx.ModelProto:
    """With `eight_bit`, matrices are stored as int8, and the runtime widens them as it loads."""
    return _Builder(model, eight_bit).build()


class _Builder:
    """Values are passed around as their names in the graph."""

    def __init__(self, model: GPT, eight_bit: bool) -> None:
        self._config, self._vocab_size = model.config, model.vocab_size
        self._head_width = model.config.width // model.config.heads
        self._weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
        self._eight_bit = eight_bit
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[TensorProto] = []

    def build(self) -> onnx.ModelProto:
        embedding = self._matrix("embedding")
        x = self._op("Gather", embedding, "input_ids")  # (B, T, C)
        rotation = None
        if self._config.positions == "learned":
            positions = self._store("positions", self._weights["positions"])
            x = self._op("Add", x, self._op("Gather", positions, "position_ids"))
        else:
            rotation = self._rotation()
        mask = self._mask()
        for layer in range(self._config.layers):
            x = self._op("Add", x, self._attention(x, layer, rotation, mask))
            x = self._op("Add", x, self._mlp(x, layer))
        self._op("MatMul", self._norm(x, "norm"), self._op("Transpose", embedding), name="logits")
        inputs, outputs = self._interface()
        return helper.make_model(
            helper.make_graph(self._nodes, "elastic-gpt", inputs, outputs, self._initializers),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="elastic-gpt",
        )

    def _interface(self) -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
        value, integers, floats = (
            helper.make_tensor_value_info,
            TensorProto.INT64,
            TensorProto.FLOAT,
        )
        B, T, P, total = "batch_size", "sequence_length", "past_sequence_length", "total_length"
        H, D = self._config.heads, self._head_width
        cached = [f"{n}.{kind}" for n in range(self._config.layers) for kind in ("key", "value")]
        inputs = [
            value("input_ids", integers, [B, T]),
            value("attention_mask", integers, [B, total]),
            value("position_ids", integers, [B, T]),
            *(value(f"past_key_values.{name}", floats, [B, H, P, D]) for name in cached),
        ]
        outputs = [
            value("logits", floats, [B, T, self._vocab_size]),
            *(value(f"present.{name}", floats, [B, H, total, D]) for name in cached),
        ]
        return inputs, outputs

    def _attention(self, x: str, layer: int, rotation: tuple[str, str] | None, mask: str) -> str:
        op, block = self._op, f"blocks.{layer}"
        qkv = self._linear(self._norm(x, f"{block}.attention_norm"), f"{block}.attention.qkv")
        qkv = op("Reshape", qkv, [0, 0, 3, self._config.heads, self._head_width])
        qkv = op("Transpose", qkv, perm=[2, 0, 3, 1, 4])  # (3, B, H, T, D)
        q, k, v = (op("Gather", qkv, index) for index in range(3))
        if rotation is not None:
            q, k = self._rotate(q, *rotation), self._rotate(k, *rotation)
        k = op("Concat", f"past_key_values.{layer}.key", k, axis=2, name=f"present.{layer}.key")
        v = op("Concat", f"past_key_values.{layer}.value", v, axis=2, name=f"present.{layer}.value")
        q = op("Mul", q, self._head_width**-0.5)
        scores = op("MatMul", q, op("Transpose", k, perm=[0, 1, 3, 2]))  # (B, H, T, P + T)
        mixed = op("MatMul", op("Softmax", op("Add", scores, mask), axis=-1), v)
        mixed = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, self._config.width])
        return self._linear(mixed, f"{block}.attention.out")

    def _mlp(self, x: str, layer: int) -> str:
        op, block = self._op, f"blocks.{layer}"
        x = self._linear(self._norm(x, f"{block}.mlp_norm"), f"{block}.mlp_in")
        if self._config.activation == "gelu":
            gate = op("Erf", op("Div", x, math.sqrt(2)))
        else:
            cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
            gate = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
        return self._linear(op("Mul", op("Mul", x, op("Add", gate, 1.0)), 0.5), f"{block}.mlp_out")

    def _mask(self) -> str:
        """(B, 1, T, P + T), added to scores: a token sees itself and all before it but padding."""
        op = self._op
        new = op("Gather", op("Shape", "input_ids"), 1)
        total = op("Gather", op("Shape", "attention_mask"), 1)
        queries = op("Unsqueeze", op("Range", op("Sub", total, new), total, 1), [1])
        causal = op("LessOrEqual", op("Range", 0, total, 1), queries)
        real = op("Unsqueeze", op("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
        return op("Where", op("And", causal, real), 0.0, MASKED)

    def _rotation(self) -> tuple[str, str]:
        """Cosines and sines, (B, 1, T, D / 2) each."""
        op, D = self._op, self._head_width
        positions = op("Unsqueeze", op("Cast", "position_ids", to=TensorProto.FLOAT), [1, 3])
        # In torch, as in the model: a last bit of difference here grows with the position.
        angles = op("Mul", positions, (1 / ROTARY_BASE ** (torch.arange(0, D, 2) / D)).numpy())
        return op("Cos", angles), op("Sin", angles)

    def _rotate(self, x: str, cos: str, sin: str) -> str:
        op, half = self._op, self._head_width // 2
        first, second = (op("Slice", x, [start], [start + half], [3]) for start in (0, half))
        return op(
            "Concat",
            op("Sub", op("Mul", first, cos), op("Mul", second, sin)),
            op("Add", op("Mul", second, cos), op("Mul", first, sin)),
            axis=3,
        )

    def _linear(self, x: str, name: str) -> str:
        product = self._op("MatMul", x, self._op("Transpose", self._matrix(f"{name}.weight")))
        return self._op("Add", product, self._store(f"{name}.bias", self._weights[f"{name}.bias"]))

    def _norm(self, x: str, name: str) -> str:
        parameters = (self._store(n, self._weights[n]) for n in (f"{name}.weight", f"{name}.bias"))
        return self._op("LayerNormalization", x, *parameters, epsilon=NORM_EPSILON)

    def _matrix(self, name: str) -> str:
        matrix = self._weights[name]
        if not self._eight_bit:
            return self._store(name, matrix)
        # A scale for each row. Activations stay in fp32, since 8 bits handle their outliers badly.
        scale = np.maximum(np.abs(matrix).max(axis=1, keepdims=True) / 127, np.float32(1e-30))
        levels = self._store(name, np.round(matrix / scale).astype(np.int8))
        # Runtimes fold a Cast and a Mul once, but run a DequantizeLinear for every token.
        widened = self._op("Cast", levels, to=TensorProto.FLOAT)
        return self._op("Mul", widened, self._store(f"{name}.scale", scale))

    def _op(self, kind: str, *inputs: object, name: str | None = None, **attributes: Any) -> str:
        """Add a node. An input that is not a name is a constant, of int64 or fp32."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        name = name or f"{kind}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, names, [name], **attributes))
        return name

    def _constant(self, value: object) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self._store(f"constant_{len(self._initializers)}", array)

    def _store(self, name: str, array: np.ndarray) -> str:
        self._initializers.append(numpy_helper.from_array(array, name))
        return name
