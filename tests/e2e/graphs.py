"""Small ONNX models, put together by hand. Those that PyTorch exports are in tests/peer."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def node(kind, inputs, output, **attributes):
    return helper.make_node(kind, inputs.split(), output.split(), name=output.split()[0], **attributes)


def model_of(nodes, weights, input_shape, output_shape, opset=18, producer=""):
    """It takes `x` and gives `y`. A weight that is a tuple is random, of that shape."""
    random = np.random.default_rng(0)
    arrays = {
        name: random.normal(0, 0.3, value).astype(np.float32) if isinstance(value, tuple) else value
        for name, value in weights.items()
    }
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, output_shape)],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9, producer_name=producer
    )


def classifier(input_shape=("batch", 3, "height", "width")):
    nodes = [
        node("Conv", "x conv.weight", "a", pads=[1] * 4),
        node("BatchNormalization", "a bn.weight bn.bias bn.running_mean bn.running_var", "b m v", training_mode=1),
        node("Relu", "b", "c"),
        node("GlobalAveragePool", "c", "d"),
        node("Flatten", "d", "e"),
        node("Dropout", "e rate trains", "f"),
        node("Gemm", "f fc.weight fc.bias", "y", transB=1),
    ]
    ones, zeros = np.ones(8, np.float32), np.zeros(8, np.float32)
    weights = {"conv.weight": (8, 3, 3, 3), "fc.weight": (3, 8), "fc.bias": (3,)}
    weights |= {"bn.weight": ones, "bn.bias": zeros, "bn.running_mean": zeros, "bn.running_var": ones}
    weights |= {"rate": np.float32(0.1), "trains": np.bool_(True)}
    return model_of(nodes, weights, input_shape, (input_shape[0], 3))


def perceptron():
    nodes = [
        node("Gemm", "x 0.weight 0.bias", "a", transB=1),
        node("Tanh", "a", "b"),
        node("Gemm", "b 2.weight", "y", transB=1),
    ]
    return model_of(nodes, {"0.weight": (16, 5), "0.bias": (16,), "2.weight": (2, 16)}, ("batch", 5), ("batch", 2))


def segmenter():
    """It declares nothing of its output."""
    nodes = [
        node("Conv", "x down.weight", "a", strides=[2, 2]),
        node("Relu", "a", "b"),
        helper.make_node("Resize", ["b", "", "scales"], ["c"], mode="linear"),
        node("Concat", "x c", "d", axis=1),
        node("Conv", "d head.weight", "y"),
    ]
    weights = {"down.weight": (4, 1, 2, 2), "head.weight": (2, 5, 1, 1), "scales": np.float32([1, 1, 2, 2])}
    return model_of(nodes, weights, ("batch", 1, "height", "width"), None)


def save(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **options)
    return {"onnx": str(path)}


def weights_in(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
