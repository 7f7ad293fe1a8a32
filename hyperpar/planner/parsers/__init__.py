"""Reads training configs.

`reading` loads a file and finds the parser that recognises it. `config` and `section` are what a parser works with.
`builtin` lists the parsers that come with hyperpar, each of which has a file of its format's name.
"""
