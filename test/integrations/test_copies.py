"""Models hold ops and kernels as attributes, and are copied and pickled with them."""

import copy
import pickle

import tilewright as tw


def test_ops_are_pickled_by_name():
    ops = [getattr(tw.ops, name) for name in tw.ops.__all__]
    assert pickle.loads(pickle.dumps(ops)) == ops


def test_a_deep_copy_shares_its_kernels():
    @tw.kernel
    def clear(x):
        x[:4] = tw.zeros((4,))

    assert copy.deepcopy([clear]) == [clear]
