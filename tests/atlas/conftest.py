import pytest
import torch


@pytest.fixture
def tf32():
    """A caller who trades precision for speed."""
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False
