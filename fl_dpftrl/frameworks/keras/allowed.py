"""Which of TensorFlow's operations a row's graph may hold, and which rows may run together."""

import re
from collections.abc import Mapping, Sequence

import tensorflow as tf

from fl_dpftrl.frameworks.keras.private import CUSTOM_GRADIENT

# `vectorized_map` runs these along an axis for the rows, or in a loop over them.
_ROW_BY_ROW = """
    Abs Add AddN AddV2 BiasAdd BiasAddGrad Cast Ceil Cos DivNoNan Erf Erfc Exp Expm1 Floor FloorDiv
    FloorMod Log Log1p Maximum Minimum Mul MulNoNan Neg Pow RealDiv Reciprocal ReciprocalGrad Round
    Rsqrt RsqrtGrad Sign Sin Sqrt SqrtGrad Square SquaredDifference Sub Xdivy Xlogy
    Equal Greater GreaterEqual IsFinite IsInf IsNan Less LessEqual LogicalAnd LogicalNot LogicalOr
    NotEqual Select SelectV2
    Elu EluGrad LeakyRelu LeakyReluGrad LogSoftmax Relu Relu6 Relu6Grad ReluGrad Selu SeluGrad
    Sigmoid SigmoidGrad Softmax Softplus SoftplusGrad Softsign SoftsignGrad Tanh TanhGrad
    All Any ArgMax ArgMin Cumsum Max Mean Min Prod Sum
    BatchMatMul BatchMatMulV2 Einsum MatMul
    AvgPool AvgPoolGrad Conv2D Conv2DBackpropFilter Conv2DBackpropInput DepthwiseConv2dNative
    DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput MaxPool MaxPoolGrad
    AvgPool3D AvgPool3DGrad Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2 MaxPool3D
    MaxPool3DGrad OneHot SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits
    BatchToSpaceND BroadcastTo ConcatV2 ExpandDims MatrixBandPart Pack Pad PadV2 Reshape ReverseV2
    Slice SpaceToBatchND Split SplitV Squeeze StridedSlice StridedSliceGrad Tile Transpose Unpack
    BroadcastArgs BroadcastGradientArgs ConcatOffset DynamicStitch InvertPermutation Range Rank
    Shape ShapeN Size
    Assert Const EnsureShape Fill Identity IdentityN NoOp OnesLike Placeholder PreventGradient
    ReadVariableOp StopGradient ZerosLike
    StatelessRandomGetKeyCounter StatelessRandomNormalV2 StatelessRandomUniformV2
"""
_ALLOWED = frozenset(_ROW_BY_ROW.split())
_KEEPS_STATE = re.compile(
    r"Assign|Resource(Scatter|Apply|SparseApply|StridedSliceAssign)|LookupTable(Insert|Remove)"
    r"|Random|Stateful(?!PartitionedCall)|Rng|Multinomial|(Parameterized)?TruncatedN"
)


def refuse_state(graph: tf.Graph) -> None:
    """The model's own variables and seeds are a row's own. These would be shared by all rows."""
    whole = graph.as_graph_def()
    nodes = [*whole.node, *(node for inner in whole.library.function for node in inner.node_def)]
    for node in nodes:
        if _KEEPS_STATE.match(node.op):
            raise ValueError(
                f"The model or the loss uses {node.op}, which carries state from one record to the "
                "next. Keep state in the model's own weights, and draw random numbers from "
                "keras.random with a layer's SeedGenerator."
            )


def refuse_hidden(without_gradient: Mapping[str, tf.Tensor]) -> None:
    """A custom gradient follows variables, and loses a row's own copy of a weight that it uses."""
    for key, weight in without_gradient.items():
        operations = weight.graph.get_operations() if weight.consumers() else ()
        if any(CUSTOM_GRADIENT in op.node_def.attr for op in operations):
            raise ValueError(
                f"{key!r} is used but gets no gradient, as happens inside keras.remat, "
                "tf.recompute_grad and tf.custom_gradient. Call its layer directly, or freeze it."
            )


def indices_in_range(operations: Sequence[tf.Operation]) -> tf.Tensor:
    """Whether one row's graph may run beside others. Raises if it never may.

    Vectorising joins the rows' tables and shifts their indices, so that an index which is out of
    range would land in another row.
    """
    checks = [tf.constant(True)]
    for op in operations:
        if op.type == "GatherV2":
            size = tf.shape(op.inputs[0])[op.inputs[2]]
        elif op.type == "ResourceGather":
            size = tf.raw_ops.VariableShape(input=op.inputs[0])[op.get_attr("batch_dims")]
        elif op.type == "UnsortedSegmentSum":
            size = op.inputs[2]
        elif op.type in _ALLOWED:
            continue
        else:
            raise NotImplementedError(f"{op.type} is not known to keep rows apart.")
        indices = tf.cast(op.inputs[1], tf.int64)
        checks.append(tf.reduce_all((indices >= 0) & (indices < tf.cast(size, tf.int64))))
    return tf.reduce_all(tf.stack(checks))
