import gc
import types

import numpy as np
import torch


def reachable(root):
    """Everything that `root` refers to, short of the code of modules and classes."""
    seen, waiting = {}, [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType):
            continue
        seen[id(item)] = item
        if isinstance(item, types.FunctionType):
            waiting += [item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__]
        elif isinstance(item, np.ndarray):
            waiting.append(item.base)
        elif isinstance(item, torch.Tensor):
            waiting += [item._base, item.__dict__]
        else:
            waiting += gc.get_referents(item)
    return list(seen.values())
