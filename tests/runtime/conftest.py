import pytest
import torch


@pytest.fixture
def set_thread_count():
    """Yield `torch.set_num_threads`, and restore the thread count after the test."""
    thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(thread_count)
