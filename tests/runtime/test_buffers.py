from rgbwfuse.runtime import buffers
from rgbwfuse.runtime.buffers import allocate_buffer
from rgbwfuse.runtime.scheduler import map_parallel


def test_a_buffer_is_reused_only_after_all_views_are_freed():
    first = allocate_buffer(2048, 2048)
    address, view = first.data_ptr(), first[5:].T
    del first
    second = allocate_buffer(2048, 2048)
    assert second.data_ptr() != address
    del view
    assert address in [
        tensor.data_ptr() for tensor in [allocate_buffer(2048, 2048) for _ in range(len(buffers._free_blocks))]
    ]


def test_a_larger_buffer_replaces_the_idle_ones(monkeypatch):
    monkeypatch.setattr(buffers, "_free_blocks", [])
    with buffers.enable_buffer_pool():
        [buffers.allocate_buffer(2**20) for _ in range(6)]
        assert len(buffers._free_blocks) == 6
        buffers.allocate_buffer(2**21)
        assert len(buffers._free_blocks) == 1


def test_buffers_are_retained_only_during_a_call(monkeypatch):
    monkeypatch.setattr(buffers, "_active_scopes", [])
    monkeypatch.setattr(buffers, "_free_blocks", [])

    def count_idle_bytes(count=0):
        [buffers.allocate_buffer(2**23) for _ in range(count)]
        return sum(map(len, buffers._free_blocks))

    assert map_parallel(count_idle_bytes, [8])[0] > buffers.MAX_IDLE_BYTES
    assert count_idle_bytes() <= buffers.MAX_IDLE_BYTES
    assert count_idle_bytes(8) <= buffers.MAX_IDLE_BYTES


def test_a_small_buffer_is_pooled_within_a_scope_but_takes_no_large_block(monkeypatch):
    monkeypatch.setattr(buffers, "_active_scopes", [])
    monkeypatch.setattr(buffers, "_free_blocks", [])
    allocate_buffer(2**17)
    assert not buffers._free_blocks
    with buffers.enable_buffer_pool():
        large_address, small_address = allocate_buffer(2**21).data_ptr(), allocate_buffer(2**17).data_ptr()
        assert small_address != large_address
        assert len(buffers._free_blocks) == 2
        assert allocate_buffer(2**17 - 100).data_ptr() == small_address
