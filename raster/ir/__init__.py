"""Programs as data. Every part is frozen, and checked when it is built.

views, box, geometry     buffers, views and lookups, and the arithmetic of sizes and strides
commands, command_base   the six commands; `windows` holds a convolution's geometry
program                  loops and programs
dtypes, ops, custom      promotion, the op table, and ops that users register
checks, bounds           limits and argument checks; the proof that a view stays in its buffer
coverage                 the proof that views reach all of a buffer
serialize                JSON, with `json_text` and `tables`
"""
