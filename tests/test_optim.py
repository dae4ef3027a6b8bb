import numpy as np
import pytest

import tapegraph as tg
from tapegraph import optim
from tests.helpers import FLOATS, assert_close, assert_equal, leaf

pytestmark = pytest.mark.usefixtures("device")


def steps(opt, p, gradients):
    for gradient in gradients:
        p.grad = np.full(p.shape, gradient)
        opt.step()
    return p


@pytest.mark.parametrize("dtype", FLOATS)
def test_steps_worked_by_hand(dtype):
    p = leaf(0.0, dtype)
    assert_equal(steps(optim.SGD([p], lr=0.5, momentum=0.5), p, [1, 1]), -1.25)
    p = leaf(0.0, dtype)
    opt, found = optim.Adam([p]), []
    for opt.lr in 0.1, 0.1, 0.01:
        found.append(steps(opt, p, [1]).item())
    assert_close(found, [-0.1, -0.2, -0.21], 1e-2)
    assert p.grad.item() == 1 and p.dtype.name == dtype


@pytest.mark.parametrize(
    "make", [lambda ps: optim.SGD(ps, 0.1, 0.9), lambda ps: optim.Adam(ps, 0.1, amsgrad=True)]
)
def test_training_resumes_exactly_from_a_saved_state(make, tmp_path):
    p = leaf([1, 2])
    opt = make([p])
    resumed = leaf(steps(opt, p, [3, -1]))
    snapshot = opt.state_dict()
    steps(opt, p, [2, 5])
    tg.save(tmp_path / "opt", snapshot)
    other = make([resumed])
    other.lr = 7
    other.load_state_dict(tg.load(tmp_path / "opt", "cpu"))
    assert_equal(steps(other, resumed, [2, 5]), p)


def test_a_state_that_does_not_fit_is_refused():
    p = leaf([1, 2])
    opt = optim.Adam([p])
    steps(opt, p, [1])
    for other, words in (
        (optim.Adam([leaf([1])]), "shape"),
        (optim.SGD([p]), "momentum"),
        (optim.Adam([p, leaf(1)]), "groups"),
    ):
        with pytest.raises(ValueError, match=words):
            other.load_state_dict(opt.state_dict())
        assert other.state == {}


def test_groups_have_their_own_settings():
    a, b, idle = leaf(0.0), leaf(0.0), leaf(5.0)
    opt = optim.SGD([{"params": [a, idle]}, {"params": b, "lr": 2}], lr=1, weight_decay=1)
    a.grad = b.grad = 1
    assert opt.step(lambda: "loss") == "loss"
    assert (a.item(), b.item(), idle.item()) == (-1, -2, 5)
    for use in lambda: opt.lr, lambda: setattr(opt, "lr", 3):
        with pytest.raises(ValueError, match="rates differ"):
            use()
    opt.zero_grad(set_to_none=False)
    assert a.grad.item() == 0 and idle.grad is None
    opt.zero_grad()
    with pytest.warns(UserWarning, match="no parameter has a gradient"):
        opt.step()
