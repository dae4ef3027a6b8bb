"""Each call of a captured step has the effect of one plain call."""

import collections
import functools
import gc
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tapegraph as tg
from tapegraph import nn, optim
from tests.support.helpers import assert_close, assert_equal, leaf

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.standin]
NEAR, assert_same_values = functools.partial(assert_close, tolerance=1e-4), assert_equal


@pytest.fixture(autouse=True, params=["capture", "compile"])
def speed_up(request, monkeypatch):
    """`compile` has the rules of `capture`, so every test here runs with it in that place too."""
    monkeypatch.setattr(tg, "capture", getattr(tg, request.param))
    monkeypatch.setitem(globals(), "assert_same_values", assert_equal if request.param == "capture" else NEAR)
    return request.param


def plainly(step):
    return step


def assert_same(experiment):
    """`experiment(wrap)` returns tensors, which must not depend on whether `wrap` captures.

    On a GPU some of its calls must be replays, which do not run the step.
    """
    results, counts = [], collections.Counter()

    def counted(name, f):
        return lambda *args: (counts.update([name]), f(*args))[1]

    def capture(step):
        return counted("calls", tg.capture(counted("runs", step)))

    for wrap in plainly, capture:
        tg.manual_seed(0)
        results.append([*experiment(wrap), tg.rand(3)])
    if tg.get_default_device() != "cpu":
        assert counts["runs"] < counts["calls"]
    elif tg.capture is not tg.compile:
        assert counts["runs"] == counts["calls"]
    for expected, got in zip(*results, strict=True):
        assert_same_values(got, expected)


def trainer(opt, loss_of):
    def step(*batch):
        with tg.Graph() as g:
            loss = loss_of(*batch)
        opt.zero_grad()
        g.backward(loss)
        opt.step()
        return loss

    return step


@pytest.mark.parametrize("precision", [None, pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_200_steps_of_real_training(precision, device):
    runs = []

    def experiment(wrap):
        model = nn.Sequential(
            *(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4, momentum=None), nn.GELU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, 3)),
        )
        opt = optim.AdamW(model.parameters(), 0.01)
        schedule, losses = optim.lr_scheduler.WarmupCosine(opt, 5, 70), []
        images, labels = tg.randn(44, 1, 6, 6), tg.randint(0, 3, 44).numpy()

        @wrap
        def step(x, y, updates):
            runs.append(wrap is not plainly)
            with tg.Graph() as g, tg.autocast(precision):
                loss = tg.cross_entropy(model(x), y, label_smoothing=0.1)
            if model.training:
                g.backward(loss)
            if updates:
                tg.clip_grad_norm_(model.parameters(), 1.0)
                opt.step()
                opt.zero_grad()
            return loss

        for _ in range(34):
            for number, start in enumerate(range(0, 44, 8)):  # the last batch is smaller
                losses.append(step(images[start : start + 8], labels[start : start + 8], number % 3 == 2))
                if number % 3 == 2:
                    schedule.step()
            model.eval()
            losses.append(step(images[:8], labels[:8], False))
            model.train()
        assert losses[-1] < losses[6] and opt.state_dict()["state"][0]["step"] == 68
        return [*losses, *model.state_dict().values()]

    assert_same(experiment)
    assert sum(runs) == 10 or device == "cpu"


class Sequences(nn.Module):
    def __init__(self):
        self.words, self.lstm = nn.Embedding(9, 8, 0), nn.LSTM(8, 4, bidirectional=True)
        self.block = nn.TransformerEncoderLayer(8, 2, 8, 0.1, "gelu")

    def forward(self, tokens):
        x = tg.pad_packed_sequence(self.lstm(tg.pack_padded_sequence(self.words(tokens), [5, 2, 4]))[0])[0]
        x = tg.checkpoint(self.block, tg.rotary_embedding(x), is_causal=True)
        x = tg.interpolate(tg.stack([x[i % 5] * [i] for i in range(20)], 1), 4, mode="linear")
        return tg.adaptive_avg_pool1d(x, 3).cumsum(1).mean() + tg.where(x > 0, x, 0).max()


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: optim.SGD(parameters, 0.01, 0.9, 0.1),
        lambda parameters: optim.Adam(parameters, 0.01, eps=1e-3, amsgrad=True),
        lambda parameters: optim.RMSprop(parameters, eps=1e-3, momentum=0.5, centered=True),
    ],
    ids=["SGD", "Adam", "RMSprop"],
)
def test_sequence_layers_constants_and_checkpoints(make):
    """The keys' bias has a gradient of 0 but for rounding, which the usual `eps` would magnify."""

    def experiment(wrap):
        model = Sequences()
        step = wrap(trainer(make(model.parameters()), model))
        return [*(step(tg.randint(0, 9, (5, 3))) for _ in range(5)), *model.parameters()]

    assert_same(experiment)


def test_a_function_that_is_first_fused_inside_the_step():
    def experiment(wrap):
        w, f = leaf([1, 2]), tg.fuse(lambda x, rate: tg.sin(x * rate))
        step = wrap(trainer(optim.SGD([w], 0.1), lambda: f(w, 0.5).sum()))
        return [step() for _ in range(4)]

    assert_same(experiment)


def test_sorting():
    def experiment(wrap):
        step = wrap(lambda x: (tg.sort(x), tg.topk(x.reshape(4, -1), 2).indices))
        return [y for length in (8, 100_000) for _ in range(4) for y in step(tg.randn(length))]

    assert_same(experiment)


def test_rates_stay_live_and_dropout_differs():
    p = leaf(0.0)
    opt, found = optim.Adam([p]), []
    step = tg.capture(trainer(opt, lambda: p * 1))
    for opt.lr in 0.1, 0.1, 0.01, 0.5:
        step()
        found.append(p.item())
    assert_close(found, [-0.1, -0.2, -0.21, -0.71], 1e-5)
    drop = tg.capture(tg.dropout)
    assert len({drop(tg.ones(64)).numpy().tobytes() for _ in range(5)}) == 5


def test_results_gradients_and_other_memory_are_left_alone():
    w = leaf(np.ones(1000, "float32"))

    @tg.capture
    def step(x):
        with tg.Graph() as g:
            y = tg.exp(tg.log(x * w)) * 10
        w.grad = None
        g.backward(y, tg.ones_like(y))
        return {"y": [y], "same": x, "raw": y.data, "text": "kept"}

    results, gradients, others = [], [], []
    for n in range(1, 6):
        results.append(step(np.full(1000, n, "float32")))
        gradients.append(w.grad)
        others = [*others[-1:], *(tg.full(1000, -1.0) for _ in range(9))]
        gc.collect()
    assert all((each == -1).all() for each in others) and results[-1]["text"] == "kept"
    for found in (
        [r["y"][0] for r in results],
        [r["raw"] for r in results],
        [r["same"] * 10 for r in results],
        gradients,
    ):
        assert_close([each[-1].item() for each in found], [10, 20, 30, 40, 50])


@pytest.mark.parametrize("calls", [1, 3])
def test_it_follows_what_changes_between_calls(calls):
    def experiment(wrap):
        model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)), tg.randn(4, 2)
        opt, losses = optim.Adam(model.parameters(), 0.1), []
        plain = trainer(opt, lambda scale: model(x.astype(model[0].weight.dtype)).mean() * scale)
        step, saved = wrap(plain), {}
        model[0].requires_grad_(False)
        for change in (
            lambda: (model[0].requires_grad_(True), model[2].requires_grad_(False)),
            lambda: None,
            lambda: model.requires_grad_(True),
            lambda: saved.update(model=model.state_dict(), opt=opt.state_dict()),
            lambda: x.assign(x * 2),
            lambda: model[0].requires_grad_(False),
            lambda: model[0].requires_grad_(True),
            lambda: opt.param_groups[0].update(betas=(0.5, 0.6), weight_decay=0.1),
            lambda: opt.param_groups[0].update(amsgrad=True),
            lambda: plain(3.0),
            lambda: (model.load_state_dict(saved["model"]), opt.load_state_dict(saved["opt"])),
            lambda: opt.state.clear(),
            lambda: model.to("float64"),
            lambda: None,
        ):
            losses += [step(scale) for scale in (1.0, 2.0) * calls]
            change()
        return [*losses, *model.parameters()]

    assert_same(experiment)


def test_it_follows_tensors_that_no_op_is_given():
    def experiment(wrap):
        norm, w, x = nn.BatchNorm1d(2).eval(), leaf(tg.randn(2, 2)), tg.randn(3, 2)
        step, results = wrap(lambda x: norm(x) @ w.detach()), []
        for change in (
            lambda: setattr(norm, "running_mean", tg.ones(2)),
            lambda: setattr(w, "data", w.data * 2),
            int,
        ):
            results += [step(x) for _ in range(3)]
            change()
            results += [tg.full(2, 7.0) for _ in range(9)]  # which would take over freed memory
        return results

    assert_same(experiment)


def test_steps_that_freeze_each_others_models(device):
    runs = []

    def experiment(wrap):
        pair, x = [nn.Linear(2, 2) for _ in range(2)], tg.randn(3, 2)
        plain = [trainer(optim.Adam(each.parameters()), lambda: pair[0](pair[1](x)).sum()) for each in pair]

        @wrap
        def step(turn):
            runs.append(wrap is not plainly)
            pair[turn].requires_grad_(True), pair[1 - turn].requires_grad_(False)
            return plain[turn]()

        losses = [step(turn) for turn in (0, 1) * 8]
        assert [each.weight.requires_grad for each in pair] == [False, True]
        return losses

    assert_same(experiment)
    assert sum(runs) == (16 if device == "cpu" else 5)


def test_arguments_that_are_written_shared_or_leaves():
    def experiment(wrap):
        @wrap
        def step(total, other, w):
            total += 1
            with tg.Graph() as g:
                y = (w * other).sum()
            g.backward(y)

        a, b, weights = tg.zeros((2, 2)).T, tg.ones((2, 2)), [leaf([1, 2]), leaf([3, 4])]
        for _ in range(4):
            step(a, a, weights[0]), step(a, b, weights[1]), step(b, a, weights[1])
        return a, b, *(w.grad for w in weights)

    assert_same(experiment)


def test_inside_a_graph_it_is_a_plain_call_and_a_replays_write_is_seen():
    w, step = leaf([1, 2]), tg.capture(lambda x: x * x)
    opt = optim.SGD([w], 0.25)
    update = tg.capture(trainer(opt, lambda: w.sum()))
    for _ in range(4):
        step(w.detach())
        with tg.Graph() as g:
            y = step(w * 1).sum() + (w * w).sum()
        assert_equal(g.grad(y, [w], retain_graph=True)[0], 4 * w)
        update()
        with pytest.raises(RuntimeError, match="written in place"):
            g.backward(y)


def test_a_bad_label_is_reported_from_a_replay():
    step = tg.capture(tg.cross_entropy)
    for _ in range(2):
        for _ in range(3):
            assert_close(step(tg.zeros((1, 2)), tg.tensor([1])), np.log(2))
        with pytest.raises(IndexError, match="label 2"):
            step(tg.zeros((1, 2)), tg.tensor([2])).item()


def test_what_cannot_be_replayed_raises_on_both_devices():
    norm, x = nn.BatchNorm1d(1), tg.ones(1)
    opt = optim.SGD(norm.parameters())
    schedule = optim.lr_scheduler.LambdaLR(opt, float)
    for step, words in [
        (x.item, "reading a tensor"),
        (lambda: 1 if x > 0 else 0, "reading a tensor"),
        (lambda: print(x), "reading a tensor"),
        (lambda: np.asarray(x), "reading a tensor"),
        (lambda: setattr(opt, "lr", 1), "setting lr"),
        (schedule.step, "setting lr"),
        (lambda: tg.manual_seed(1), "random state"),
        (lambda: setattr(norm, "running_mean", x + 1), "replacing BatchNorm1d.running_mean"),
        (lambda: norm.to("float64"), "other memory"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            tg.capture(step)()
    assert (x.item(), opt.lr, schedule.last_epoch) == (1, 0, 0)
    for call in lambda: tg.capture(types.SimpleNamespace)(x=x), lambda: tg.capture(len)({x}):
        with pytest.raises(TypeError, match="capture: expected"):
            call()


@pytest.mark.parametrize("waits", [lambda y: y[y > 0], lambda y: y.to("cpu").to("cuda")])
def test_a_failed_recording_names_the_line_and_changes_nothing(waits, gpu):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())
    opt, x = optim.Adam(model.parameters()), tg.randn(4, 2)
    plain = trainer(opt, lambda: model(x).sum())

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        return [each.tolist() for each in tensors], opt.state_dict()["state"][0]["step"], tg.get_rng_state()

    step = tg.capture(lambda: (plain(), waits(x * 2)))
    for _ in range(2):
        step()
        before = state()
        with pytest.raises(RuntimeError, match=r"cannot record the work at .*test_capture.py:\d+\n.*waits"):
            step()
        assert state() == before
    again = tg.capture(plain)
    assert all(np.isfinite(each().item()) for each in (plain, again, again, again))


def test_only_the_last_eight_recordings_are_kept(gpu):
    runs = []
    step = tg.capture(lambda n: (runs.append(n), tg.ones(2**10).sum() * n)[1])
    for n in [*range(10), 9, 2, 0]:
        assert [step(n).item() for _ in range(3)] == [n * 2**10] * 3
    assert runs == [n for n in [*range(10), 0] for _ in range(2)]


def test_the_limit_of_clipping_can_be_a_tensor(device):
    weight = tg.zeros(2, requires_grad=True)

    @tg.capture
    def step(gradient, limit):
        weight.grad = gradient
        tg.clip_grad_norm_(weight, limit)
        return weight.grad

    for limit in 1.0, 2.0, 3.0, 10.0:
        assert_close(step(tg.tensor([3.0, 4.0]), tg.tensor(limit)), np.array([0.6, 0.8]) * min(limit, 5))


def test_writes_reach_a_numpy_argument():
    step, u = tg.capture(lambda u: u.__iadd__(1) * 2), np.zeros(2)
    for _ in range(4):
        step(u)
    assert u.tolist() == [4, 4]


def test_a_step_that_gives_a_name_a_new_tensor():
    state = {"total": tg.zeros(3)}

    @tg.capture
    def step(x):
        state["total"] = state["total"] + x
        return state["total"]

    assert [step(tg.ones(3))[0].item() for _ in range(7)] == [1, 2, 3, 4, 5, 6, 7]


def test_threads_share_a_step():
    step = tg.capture(lambda x: x * 2 + 1)
    step(tg.zeros(4)), step(tg.zeros(4))

    def is_right(n):
        return step(tg.full(4, float(n))).tolist() == [2 * n + 1] * 4

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(is_right, range(150)))
    finally:
        sys.setswitchinterval(interval)


def test_on_a_cpu_the_step_has_the_arguments_own_memory():
    x = tg.ones(4, device="cpu")

    @tg.capture
    def step(a, b):
        a += 1
        b.data[...] *= 2
        return a + 0

    if tg.capture is tg.compile:  # which takes each argument apart, as a GPU does
        assert step(y := x.copy(), x).tolist() == y.tolist() == x.tolist() == [2] * 4
    else:
        assert step(x[:2], x).tolist() == [4, 4] and x.tolist() == [4, 4, 2, 2]
