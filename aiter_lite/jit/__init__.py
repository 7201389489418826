"""The module system: config -> recipe -> cache, or ninja on a miss -> ctypes. It knows no op family.

A cache hit imports only paths, targets, config, sources, tuning, recipe,
compilers, cache, interface, runtimes and loader.
"""
