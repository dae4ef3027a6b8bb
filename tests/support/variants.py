"""Instances of the built-in kernels: one for each mix of dtypes that the package launches."""

import itertools
import re

from tapegraph.backend.signature import C_TYPES

FLOATS = ["tg::float16", "tg::bfloat16", "float", "double"]
WIDE = ["float", "double"]
TAPS = ["unsigned char", "unsigned short", "unsigned int"]
BITS = [*TAPS, "unsigned long long"]
INTEGERS = ["signed char", "short", "int", "long long", *BITS]
IDS = ["short", "int"]
PLACES = [*IDS, "long long"]
COMPLEXES = ["tg::complex64", "tg::complex128"]
COPIED = [*FLOATS, *INTEGERS, "bool", "tg::complex64"]
INDEX = ["int", "long long"]


class Turns(tuple):
    """Arguments that are not dtypes. The instances take them in turn, instead of in every combination."""


BOOLS = Turns(["false", "true"])
SLIDING = Turns(
    [
        "Geometry<2, Unit, Sliding<3, 2, 1, 1, true, 2>, Sliding<3, 2, 1, 1, true, 3>>",
        "Geometry<1, Unit, Unit, Sliding<40, 1, 0, 2, false, 80>>",
    ]
)
GEOMETRY = Turns([*SLIDING, "Geometry<3, Tabled<2, true, 2>, Tabled<3, false, 1>, Tabled<2, true, 3>>"])
PACKS = Turns(["4, true", "2, false", "1, true", "4, false"])
REDUCING = Turns(["true, false", "false, false", "false, true", "true, false"])
SPLINES = Turns(
    [
        "2, 3, 4, 0",
        "2, 1, 5, 2",
        "3, 1, 1, 1",
        "1, 5, 2, 0",
        "2, 3, 2, 2",
        "3, 3, 4, 0",
        "2, 0, 0, 1",
        "2, 4, 3, 0",
    ]
)


def instances(*arguments):
    dtypes = [each for each in arguments if not isinstance(each, Turns)]
    for turn, chosen in enumerate(map(iter, itertools.product(*dtypes))):
        yield ", ".join(
            each[turn % len(each)] if isinstance(each, Turns) else next(chosen) for each in arguments
        )


def segment_instances(*rest):
    for t in FLOATS:
        yield from instances([t], IDS, [t], [t], Turns("01"), *rest)
        yield from instances([t], IDS, [t], IDS, Turns("232"), *rest)
        yield from instances([t], IDS, ["double"], ["double"], Turns("4"), *rest)


def alike_or_float(*rest):
    yield from instances(FLOATS[:3], ["float"], *rest)
    for t in FLOATS[:2]:
        yield from instances([t], [t], *rest)


def spread_instances(*rest):
    for t in FLOATS:
        yield from instances([t], [t], IDS, [t], Turns("014"), *rest)
        yield from instances([t], [t], IDS, IDS, Turns("2"), *rest)
    yield from instances(FLOATS[:2], ["float"], IDS, ["float"], Turns("4"), *rest)


def move_instances(*rest):
    for t in reversed(TAPS):
        yield from instances([t], [t], Turns(["false, 4, 2" if t == TAPS[2] else "false, 1, 8"]), *rest)
    yield from instances(FLOATS, FLOATS, Turns(["true, 2, 2", "true, 1, 4", "true, 1, 8"]), *rest)


_ARGUMENTS = {
    "bounds.cu": {
        "check_range": ["long long"],
        "from_start": INTEGERS,
        "check_labels": instances(INTEGERS, PLACES),
    },
    "bands.cu": {
        **{
            name: instances(
                FLOATS[:3],
                Turns(GEOMETRY[2:]),
                Turns(["8, 2, false, 1024, 2", "1, 48, true, 10240, 1"]),
                INDEX,
            )
            for name in ("pool_band", "unpool_band")
        },
        "unpack": INDEX,
    },
    "conv.cu": {
        **{name: instances(FLOATS, SLIDING, INDEX) for name in ("unfold", "fold")},
        "turn": [*(f"{t}, {t}, int" for t in FLOATS[:3]), *instances(FLOATS[:2], ["float"], ["int"])],
        "add_bias": instances(FLOATS[:3], Turns(["8, true", "1, true", "4, false"]), ["int"]),
    },
    "flash.cu": {
        "bias_of": [
            *instances([*FLOATS, "bool"], ["float"], Turns(["false"] * 4 + ["true"]), ["int"]),
            *instances(["tg::bfloat16", "bool"], ["tg::bfloat16"], BOOLS, ["int"]),
        ],
        "clear_blind": instances(FLOATS[:2], ["int"]),
        "seed_of": ["long long"],
    },
    "casts.cu": {"round_together": FLOATS[:2]},
    "copying.cu": {
        "find_difference": instances(
            [f"unsigned {each}" for each in ("char", "short", "int", "long long")], INDEX
        ),
        "transpose": instances(COPIED, Turns("21"), Turns("238"), Turns(["64, 256"]), INDEX),
    },
    "sending.cu": {"store_words": ["unsigned long long"]},
    "fractional.cu": {"tabulate": instances(WIDE, INDEX)},
    "grouping.cu": {name: instances(IDS, INDEX) for name in ("count_digits", "place_digits", "find_starts")},
    "selection.cu": {"total_repeats": instances([*WIDE, *COMPLEXES, "bool", *INTEGERS], INDEX)},
    "masks.cu": {"split": instances(FLOATS, Turns("121"), INDEX), "pick": instances(FLOATS, INDEX)},
    "moves.cu": {"move": move_instances(Turns(["Room<2, 6>", "Room<3, 1>", "Room<8, 13>"]), INDEX)},
    "msd.cu": {
        name: instances(WIDE, Turns("2332"), Turns("0122"), Turns("2112"), INDEX)
        for name in ("grow", "shrink")
    },
    "planes.cu": {
        "combine": instances(WIDE, Turns(["9", "1", "13", "6"]), INDEX),
        "dot": instances(WIDE, Turns(["13, 9", "1, 1", "6, 9", "2, 5"]), INDEX),
        "add_parts": instances(WIDE, INDEX),
    },
    "planes_tf32.cu": {
        "combine_tf32": instances(Turns(["1, false, false", "12, true, true"]), INDEX),
        "dot_tf32": instances(Turns(["1, 1, false", "3, 9, true"]), INDEX),
    },
    "places.cu": {
        "take": instances(FLOATS, PLACES, INDEX),
        "put": instances(FLOATS, PLACES, INDEX),
        "claim": INDEX,
        "keep_claims": instances(PLACES, INDEX),
    },
    "pool.cu": {
        "pool": instances(FLOATS, TAPS, GEOMETRY, REDUCING, Turns(["2, 1"] * 4 + ["1, 32"]), INDEX),
        "unpool": instances(FLOATS, TAPS, GEOMETRY, REDUCING, Turns(["2, 1", "1, 2"]), INDEX),
        "winner_places": instances(TAPS, GEOMETRY, INDEX),
    },
    "random.cu": dict.fromkeys(("uniform", "normal", "drop", "drop_again"), FLOATS),
    "recurrent.cu": {
        "begin": WIDE,
        **{
            name: instances(WIDE, Turns("3210"), Turns(["16", "4", "2", "1"]), INDEX)
            for name in ("step", "step_back")
        },
    },
    "rescaling.cu": {"rescale": instances(WIDE, BOOLS, INDEX)},
    "resample.cu": {"resample": instances(WIDE, INDEX)},
    "sampling.cu": {
        name: instances(WIDE, WIDE, SPLINES, INDEX) for name in ("sample", "find_slopes", "list_taps")
    },
    "lags.cu": {"lagged_products": instances(WIDE, INDEX)},
    "segments.cu": {
        "pool_segments": [
            *segment_instances(
                Turns(["4, false, false, 32, 4", "2, true, false, 1, 4", "1, false, false, 8, 2"]), INDEX
            ),
            *(
                f"{t}, int, {t}, {t}, 0, 2, {last}, true, 1, 2, int"
                for t, last in zip(WIDE, BOOLS, strict=True)
            ),
        ],
        "join_pieces": segment_instances(Turns(["1, false", "2, true", "4, false"]), INDEX),
        "spread": spread_instances(Turns(["2, true, 1", "1, false, 2", "4, false, 2"]), INDEX),
    },
    "sweeping.cu": {
        "sweep": instances(FLOATS[:3], IDS, Turns(["false, 4", "true, 1", "false, 2"]), INDEX),
        "read_keys": instances(FLOATS[:3], IDS, BOOLS, INDEX),
    },
    "updates.cu": {
        "update": instances(FLOATS, ["0", "1", "2", "3"]),
        "count_step": ["0", "1", "2"],
        "powers": FLOATS,
    },
    "averaging.cu": {"blend": FLOATS, "copy_all": ["unsigned char"]},
    "loss_scale.cu": {"unscale": FLOATS[1:], "adjust": ["float"]},
    "vectors.cu": {"convolve": instances([*WIDE, *COMPLEXES, "long long"], INDEX)},
    "row_norm.cu": {
        "normalise_rows": alike_or_float(Turns(["8, 32", "1, 16", "4, 16"]), INDEX),
        "normalise_rows_back": alike_or_float(Turns("4124"), INDEX),
    },
    "channel_norm.cu": {
        "measure_channels": instances(FLOATS[:3], PACKS, INDEX),
        "finish_statistics": alike_or_float(INDEX),
        "normalise_channels": alike_or_float(PACKS, INDEX),
        "correlate_channels": instances(FLOATS[:3], PACKS, INDEX),
        "finish_gradients": instances(FLOATS[:3], INDEX),
        "normalise_channels_back": alike_or_float(PACKS, INDEX),
    },
    "softmax.cu": {
        "softmax": instances(FLOATS, BOOLS, Turns("122"), INDEX),
        "softmax_back": instances(FLOATS, BOOLS, Turns("122"), INDEX),
        "surprise": instances(FLOATS, Turns("21"), INDEX),
        "total_loss": WIDE,
        "surprise_back": instances(FLOATS, Turns("21"), INDEX),
    },
    "embedding.cu": {
        "look_up": instances(FLOATS, INDEX, Turns("21"), INDEX),
        "sort_tiles": INDEX,
        "merge_runs": INDEX,
        "keys_in_order": INDEX,
        "sum_chunks": instances(FLOATS, Turns("21"), INDEX),
        "add_rows": [
            *alike_or_float(Turns("21"), INDEX),
            *instances(["double"], ["double"], Turns("2"), INDEX),
        ],
    },
}

VARIANTS = {
    file: {name: [f"{name}<{words}>" for words in arguments] for name, arguments in kernels.items()}
    for file, kernels in _ARGUMENTS.items()
}


def _dtypes_in(expression):
    return [word for word in re.split(r", |<|>", expression) if word in C_TYPES]


def require_listed(program, expression):
    """Fail if the table lacks an instance. The stand-in GPU calls this for whatever it compiles."""
    for file, kernels in VARIANTS.items():
        if f'#line 1 "{file}"' in program:
            listed = map(_dtypes_in, kernels[expression.partition("<")[0]])
            assert _dtypes_in(expression) in listed, f"add {expression} to {__file__}"
