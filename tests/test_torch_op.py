"""jit functions as PyTorch custom ops."""

import pytest
from harness import FULL

import raster as rs

torch = pytest.importorskip("torch")

from raster.torch import op  # noqa: E402


@pytest.fixture(params=["cpu", "cuda"])
def tensor(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(request.param)


@rs.jit
def affine(x, w, bias=None, scale: float = 1.0):
    y = x @ w * scale
    return y if bias is None else y + bias


@rs.jit
def add_transposed(dst, src):
    dst += src.T


@rs.jit
def take_back(total, x, rows: int):
    total += 1
    return total, x[:rows].T, rs.argmax(x, axis=0)


AFFINE = op(affine, "raster_tests::affine")
ADD_TRANSPOSED = op(add_transposed, "raster_tests::add_transposed", mutates=("dst",))
TAKE_BACK = op(take_back, "raster_tests::take_back", mutates="total")


def test_opcheck_passes(tensor):
    torch.library.opcheck(AFFINE, (tensor(3, 4), tensor(5, 4).T, tensor(5), 0.5))
    torch.library.opcheck(ADD_TRANSPOSED, (tensor(3, 4), tensor(4, 3)))
    torch.library.opcheck(TAKE_BACK, (tensor(3), tensor(4, 3), 2))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_ops_run_in_one_compiled_graph(tensor, backend):
    if backend == "inductor" and not (FULL or tensor().is_cuda):
        pytest.skip("building Inductor's C++ takes a minute; RASTER_TEST_FULL=1 runs it")

    @torch.compile(fullgraph=True, backend=backend)
    def model(x, w, total):
        y = AFFINE(x.sin(), w, scale=2.0)
        ADD_TRANSPOSED(total, y)
        return y + total.T

    for rows in 3, 6:  # the second size is symbolic
        x, w, total = tensor(rows, 4), tensor(4, 5), tensor(5, rows)
        y = x.sin() @ w * 2
        expected = total + y.T
        torch.testing.assert_close(model(x, w, total), y + expected.T)
        torch.testing.assert_close(total, expected)


def test_results_are_dense_and_alias_nothing(tensor):
    total, x = tensor(3), tensor(4, 3)
    same, part, best = TAKE_BACK(total, x, 2)
    assert torch.equal(same, total) and same.data_ptr() != total.data_ptr()
    assert torch.equal(part, x[:2].T) and part.is_contiguous()
    assert torch.equal(best, x.argmax(0))


def test_a_result_starts_its_own_storage():
    """Inductor takes an op's results to be aligned."""
    tail = op(rs.jit(lambda x: (x * 2)[1:]), "raster_tests::tail")(torch.ones(4))
    assert (tail.tolist(), tail.storage_offset(), tail.data_ptr() % 16) == ([2, 2, 2], 0, 0)


def test_the_fake_kernel_needs_no_data():
    y = AFFINE(torch.empty(1 << 30, 64, device="meta"), torch.empty(64, 8, device="meta").half())
    assert (y.shape, y.dtype, y.is_meta) == ((1 << 30, 8), torch.float32, True)


def test_lists_of_tensors_come_and_go():
    def halves(xs: list[torch.Tensor], axis=0) -> list[torch.Tensor]:
        return rs.split(rs.concat(xs, axis=axis), 2, axis=axis)

    torch.library.opcheck(op(rs.jit(halves), "raster_tests::halves"), ([torch.ones(1, 2), torch.ones(3, 2)],))


def test_our_own_tensor_annotates_a_tensor():
    def double(x: rs.Tensor) -> rs.Tensor:
        return x * 2

    assert op(rs.jit(double), "raster_tests::double")(torch.ones(1)).tolist() == [2]


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_an_undeclared_write_is_refused_before_it_happens(where):
    dst = torch.zeros(2, 2, device=where)
    with pytest.raises(ValueError, match="writes 'dst'; name it in mutates"):
        op(add_transposed, f"raster_tests::undeclared_{where}")(dst, torch.ones(2, 2, device=where))
    assert dst.is_meta or not dst.any()


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="'dst' is written, but its array overlaps itself"):
        ADD_TRANSPOSED(torch.zeros(1, 2).expand(2, 2), torch.ones(2, 2))
    with pytest.raises(ValueError, match="mutates names 'out', but raster_tests::a takes dst, src"):
        op(add_transposed, "raster_tests::a", mutates=["out"])
    with pytest.raises(ValueError, match="must look like"):
        op(affine, "two words")
    with pytest.raises(TypeError, match="PyTorch cannot describe"):
        op(lambda *xs: xs[0], "raster_tests::b")
    with pytest.raises(TypeError, match="must take a tensor"):
        op(lambda n=3: rs.arange(n), "raster_tests::d")

    def counted(x) -> tuple[torch.Tensor, int]:
        return x, len(x)

    with pytest.raises(TypeError, match="cannot return"):
        op(counted, "raster_tests::e")
    with pytest.raises(TypeError, match="annotate it with"):
        op(lambda x: rs.split(x, 2), "raster_tests::c")(torch.ones(4))
