"""First drafts: kernels of real models, each written once from the manual, and never respelled for speed.

Each spec file has a module of the same name, with its kernels in plain PyTorch, as in `examples/formulas.py`.
"""
