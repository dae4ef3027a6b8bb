"""Every instance of a built-in kernel that the package launches."""

import itertools

FLOATS = ["tg::float16", "tg::bfloat16", "float", "double"]
WIDE = ["float", "double"]
TAPS = ["unsigned char", "unsigned short", "unsigned int"]
INDEX = ["int", "long long"]
INTEGERS = ["bool", "signed char", "short", "int", "long long", "unsigned long long", *TAPS]

_ARGUMENTS = {
    "bounds.cu": {"check_range": [["long long"]]},
    "conv.cu": {"unfold": [WIDE, INDEX], "fold": [WIDE, INDEX]},
    "indexing.cu": {"total_repeats": [WIDE + INTEGERS, INDEX]},
    "pool.cu": dict.fromkeys(["max_pool", "to_winners", "from_winners"], (FLOATS, TAPS, INDEX)),
    "random.cu": {"uniform": [WIDE, ["false", "true"]]},
    "softmax.cu": {"softmax": [FLOATS, ["false", "true"], ["32", "256"], INDEX]},
}

VARIANTS = {
    file: {
        name: [f"{name}<{', '.join(words)}>" for words in itertools.product(*choices)]
        for name, choices in kernels.items()
    }
    for file, kernels in _ARGUMENTS.items()
}


def require_listed(program, expression):
    """Called for whatever the shim launches, so that this table cannot fall behind."""
    for file, kernels in VARIANTS.items():
        if f'#line 1 "{file}"' in program:
            assert expression in kernels[expression.partition("<")[0]], f"add {expression} to {__file__}"
