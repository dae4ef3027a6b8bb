"""Bad input gives the usual kind of error, which starts with the op's name and says what came."""

import re

import numpy as np
import pytest

import tapegraph as tg
from tapegraph import nn, optim

BAD_CALLS = [
    (lambda x: x + tg.ones(2), ValueError, "add", "(2, 3) and (2,)"),
    (lambda x: x + "a", TypeError, "add", "'a'"),
    (lambda x: x * None, TypeError, "multiply", "None"),
    (lambda x: x * 1j, TypeError, "multiply", "complex"),
    (lambda x: x & x, TypeError, "bitwise_and", ""),
    (lambda x: tg.where(x > 0, x, tg.ones(4)), ValueError, "where", "(4,)"),
    (lambda x: x @ x, ValueError, "matmul", "(2, 3) and (2, 3)"),
    (lambda x: x @ 2, ValueError, "matmul", "()"),
    (lambda x: tg.ones((2, 1, 1)) @ tg.ones((3, 1, 1)), ValueError, "matmul", "batch"),
    (lambda x: x.sum(2), IndexError, "sum", "axis 2"),
    (lambda x: x.mean(-3), ValueError, "mean", "axis -3"),
    (lambda x: x.sum((0, -2)), ValueError, "sum", "once"),
    (lambda x: x.sum(1.0), TypeError, "sum", "1.0"),
    (lambda x: x[:0].max(), ValueError, "max", "(0, 3)"),
    (lambda x: x.argmax((0, 1)), TypeError, "argmax", "(0, 1)"),
    (lambda x: x.view(4, -1), ValueError, "view", "(4, -1)"),
    (lambda x: x.reshape(-1, -1), ValueError, "reshape", "one -1"),
    (lambda x: x.reshape(-2, -3), ValueError, "reshape", "(-2, -3)"),
    (lambda x: x.permute(0), ValueError, "permute", "2 axes"),
    (lambda x: x.transpose(0, 1), ValueError, "transpose", "swapaxes"),
    (lambda x: x[None].transpose(1, 2), ValueError, "transpose", "swapaxes"),
    (lambda x: x.swapaxes(0, 2), IndexError, "swapaxes", "axis 2"),
    (lambda x: x.squeeze(0), ValueError, "squeeze", "(2, 3)"),
    (lambda x: tg.broadcast_to(x, (3, 3)), ValueError, "broadcast_to", "(3, 3)"),
    (lambda x: tg.transpose_batch(x, 3), ValueError, "transpose_batch", "got 3"),
    (lambda x: tg.concatenate([x, x.T]), ValueError, "concatenate", "(3, 2)"),
    (lambda x: tg.concatenate([]), ValueError, "concatenate", "none"),
    (lambda x: tg.stack([x, x[0]]), ValueError, "stack", "(3,)"),
    (lambda x: tg.split(x, 2, axis=1), ValueError, "split", "length 3"),
    (lambda x: tg.pad(x, -1), ValueError, "pad", "-1"),
    (lambda x: tg.pad(x, (1, 1, 2, 2)), ValueError, "pad", "pairs"),
    (lambda x: tg.pad(x, 1, "mirror"), ValueError, "pad", "'mirror'"),
    (lambda x: x[0, 0, 0], IndexError, "index", "got 3"),
    (lambda x: x[0.5], IndexError, "index", "0.5"),
    (lambda x: x[x], IndexError, "index", "float32"),
    (lambda x: x[[True]], IndexError, "index", "mask of shape (2,)"),
    (lambda x: x[[0, 1], [0, 1, 2]], IndexError, "index", "broadcast"),
    (lambda x: x[:0][[0]], IndexError, "index", "length 0"),
    (lambda x: x.at[0].set([1, 2]), ValueError, "set", "(3,), got (2,)"),
    (lambda x: x.at[0].set(x), ValueError, "set", "(3,), got (2, 3)"),
    (lambda x: tg.arange(2).at[0].add(0.5), TypeError, "add", "int64"),
    (lambda x: x.assign([1, 2]), ValueError, "assign", "(2,)"),
    (lambda x: tg.broadcast_to(x, (2, 2, 3)).assign(0), ValueError, "assign", "broadcast"),
    (lambda x: x[0].__iadd__(x), ValueError, "add in place", "(2, 3)"),
    (lambda x: tg.arange(2).__itruediv__(2), TypeError, "divide in place", "int64"),
    (lambda x: x.item(), ValueError, "item", "(2, 3)"),
    (lambda x: x.astype("flat32"), TypeError, "astype", "'flat32'"),
    (lambda x: x.to("gpu"), ValueError, "to", "'gpu'"),
    (lambda x: tg.tensor([[1], [2, 3]]), ValueError, "tensor", "shape"),
    (lambda x: tg.tensor(["a"]), TypeError, "tensor", "['a']"),
    (lambda x: tg.tensor(np.ma.masked_array([1.0], [True])), TypeError, "tensor", "mask"),
    (lambda x: tg.tensor([1], requires_grad=True), TypeError, "tensor", "int64"),
    (lambda x: tg.zeros(2, 3), TypeError, "zeros", "(2, 3)"),
    (lambda x: tg.ones(-1), ValueError, "ones", "(-1,)"),
    (lambda x: tg.rand(2, dtype=int), TypeError, "rand", "randint"),
    (lambda x: tg.randint(3, 3), ValueError, "randint", "low < high"),
    (lambda x: tg.randint(9, (3,)), TypeError, "randint", "size="),
    (lambda x: x.to("float64"), ValueError, "to", "astype"),
    (lambda x: tg.grad(lambda x: (x.sum(), x))(x), TypeError, "grad", "has_aux=True"),
    (lambda x: nn.Sequential(nn.ReLU), TypeError, "Sequential", "ReLU()"),
    (lambda x: tg.Kernel("scale.cu"), ValueError, "Kernel", "Path"),
    (lambda x: tg.dropout(x, 1.5), ValueError, "dropout", "1.5"),
    (lambda x: tg.softmax(tg.arange(2)), TypeError, "softmax", "int64"),
    (lambda x: nn.Linear(2, 1)(x), ValueError, "linear", "(2, 3) and (1, 2)"),
    (lambda x: nn.Linear(3, 1)(np.ones(3)), TypeError, "linear", "float32, got float64"),
    (lambda x: tg.linear(x, x, tg.ones(1)), ValueError, "linear", "bias of shape (2,)"),
    (lambda x: nn.Conv2d(1, 1, 1)(x), ValueError, "conv2d", "(2, 3)"),
    (lambda x: nn.Conv2d(2, 1, 1)(x[None]), ValueError, "conv2d", "2 input channels"),
    (lambda x: nn.Conv2d(1, 1, 3)(x[None]), ValueError, "conv2d", "size (2, 3)"),
    (lambda x: nn.Conv2d(1, 1, 1)(x[None].astype("float16")), TypeError, "conv2d", "float16"),
    (lambda x: nn.Conv2d(3, 2, 1, groups=2), ValueError, "Conv2d", "groups"),
    (lambda x: tg.max_pool2d(x[None], 0), ValueError, "max_pool2d", "kernel_size"),
    (lambda x: tg.max_pool2d(x[None], 1.5), TypeError, "max_pool2d", "1.5"),
    (lambda x: tg.max_pool2d(x[None], (1, 1, 1)), ValueError, "max_pool2d", "(1, 1, 1)"),
    (lambda x: tg.max_pool2d(x[None], 3, padding=2), ValueError, "max_pool2d", "half"),
    (lambda x: tg.max_pool3d(x, 1), ValueError, "max_pool3d", "(N, C, D, H, W) or (C, D, H, W), got (2, 3)"),
    (lambda x: tg.avg_pool1d(x > 0, 1), TypeError, "avg_pool1d", "bool"),
    (lambda x: tg.avg_pool1d(x, 1, divisor_override=0), ValueError, "avg_pool1d", "divisor_override"),
    (lambda x: tg.adaptive_avg_pool1d(x, 0), ValueError, "adaptive_avg_pool1d", "output_size"),
    (lambda x: tg.adaptive_max_pool1d(x[:, :0], 1), ValueError, "adaptive_max_pool1d", "(2, 0)"),
    (lambda x: tg.max_unpool1d(x, x, 2), TypeError, "max_unpool1d", "integer indices"),
    (lambda x: tg.max_unpool1d(x, [[0] * 3] * 2, 2, output_size=[9]), ValueError, "max_unpool1d", "(9,)"),
    (lambda x: tg.fractional_max_pool2d(x[None]), ValueError, "fractional_max_pool2d", "got none"),
    (lambda x: tg.fractional_max_pool2d(x[None], 2, 2), ValueError, "fractional_max_pool2d", "to (1, 2)"),
    (lambda x: tg.fractional_max_pool2d(x[None], alpha=1), ValueError, "fractional_max_pool2d", "above 1"),
    (lambda x: tg.fractional_max_pool2d(x[None], alpha=2, u=1), ValueError, "fractional_max_pool2d", "1.0"),
    (lambda x: nn.FractionalMaxPool2d(alpha=2, mode="any"), ValueError, "FractionalMaxPool2d", "'any'"),
    (lambda x: tg.segment_pool(x, x), TypeError, "segment_pool", "integer labels"),
    (lambda x: tg.segment_pool(x, [[0, 1]]), ValueError, "segment_pool", "(1, 2) for (2, 3)"),
    (lambda x: tg.segment_pool(x, [0, 1, 2]), ValueError, "segment_pool", "labels[None]"),
    (lambda x: tg.segment_pool(x, x > 0, "avg"), ValueError, "segment_pool", "'avg'"),
    (lambda x: tg.segment_unpool(x, tg.Segments([[0, 1]])), ValueError, "segment_unpool", "2 segments"),
    (lambda x: tg.Segments([[0]], -1), ValueError, "Segments", "-1"),
    (lambda x: tg.mask_split(x, x, [1, 1]), ValueError, "mask_split", "once"),
    (lambda x: tg.mse_loss(x[:, :1], x[:, 0]), ValueError, "mse_loss", "(2, 1), got (2,)"),
    (lambda x: tg.mse_loss(x, x, "avg"), ValueError, "mse_loss", "'avg'"),
    (lambda x: tg.cross_entropy(x, [0]), ValueError, "cross_entropy", "shape (1,)"),
    (lambda x: tg.cross_entropy(x, [0.0, 1.0]), TypeError, "cross_entropy", "integer labels"),
    (lambda x: optim.SGD([]), ValueError, "SGD", "none"),
    (lambda x: optim.SGD(x), TypeError, "SGD", "parameters()"),
    (lambda x: optim.Adam([x], lr=-1), ValueError, "Adam", "-1"),
    (lambda x: optim.Adam([{"params": x}, {"params": x}]), ValueError, "Adam", "two groups"),
]


@pytest.mark.parametrize("call, error, name, words", BAD_CALLS)
def test_bad_call(call, error, name, words, device):
    with pytest.raises(error, match=f"(?s)^{name}: .*{re.escape(words)}"):
        call(tg.ones((2, 3)))


def test_a_method_of_pytorchs_names_ours():
    x = tg.ones(2)
    with pytest.raises(AttributeError, match=r"g\.backward"):
        x.backward()
    with pytest.raises(TypeError, match="axis and keepdims"):
        tg.softmax(x, dim=0)
    assert not hasattr(x, "unsqueeze") and "clone" not in dir(x)
