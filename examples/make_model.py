"""Writes a small image classifier with seeded random weights: python examples/make_model.py OUT.onnx"""

import sys
from pathlib import Path

import numpy as np
import onnx

GRAPH = """
<ir_version: 10, opset_import: ["": 20]>
classifier (float[batch, 3, 32, 32] image) => (float[batch, 10] probabilities) {
    stem = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(image, stem_filter)
    normal = BatchNormalization(stem, scale, shift, mean, variance)
    features = Relu(normal)
    depthwise = Conv<group=16, pads=[1, 1, 1, 1]>(features, depthwise_filter)
    activated = HardSwish(depthwise)
    pointwise = Conv(activated, pointwise_filter)
    residual = Add(features, pointwise)
    pooled = GlobalAveragePool(residual)
    flat = Flatten(pooled)
    logits = Gemm<transB=1>(flat, dense)
    probabilities = Softmax(logits)
}
"""
SHAPES = {"stem_filter": (16, 3, 3, 3), "depthwise_filter": (16, 1, 3, 3), "pointwise_filter": (16, 16, 1, 1)}
SHAPES |= {"dense": (10, 16), "scale": (16,), "shift": (16,), "mean": (16,), "variance": (16,)}


def main(path):
    model, random = onnx.parser.parse_model(GRAPH), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        weights = random.uniform(0.5, 1.5, shape) if name == "variance" else random.normal(0, 0.3, shape)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype(np.float32), name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
