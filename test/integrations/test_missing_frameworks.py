import sys

import pytest

import tilewright as tw


def test_a_framework_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "tilewright.integrations.huggingface", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)  # so that importing it fails
    with pytest.raises(tw.Error, match="needs PyTorch and transformers"):
        tw.register_with_transformers()
