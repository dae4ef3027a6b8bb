"""Transforms: functions that take a function, or change how its ops run.

grad, vjp, jacobian  derivatives.py, on recorded_calls.py and own_copies.py
jvp                  forward_mode.py
vmap                 vectorising.py, on batching.py and batch_rules.py
checkpoint           checkpoint.py, on undo_log.py and samples.py
capture              capture.py, on step_notes.py and replay.py
compile              compile.py, on capture's files, tracer.py and, for a CPU, host_replay.py
"""
