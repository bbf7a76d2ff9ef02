"""Programs recorded from MNN give MNN's answers on every device."""

import corpus
import numpy as np
import pytest
from harness import assert_matches, check

pytestmark = corpus.needs_corpus

# MNN runs the table wrongly. We do what it says, which is also what the op should give.
WE_FOLLOW_THE_TABLE = {
    "binary_negative_inner_stride": "a stride of -1 runs backwards",
    "float_less_negative": "floats are compared as floats",
    "gather_middle_out_of_range": "an index that takes the box outside its buffer reads zeros",
    "init_offset_ignored": "an init copy keeps its offsets",
    "int_floormod_mixed_signs": "FLOORMOD takes the divisor's sign",
    "matmul_padded_rows": "strides that agree with the transpose flags count",
    "raster_dense_shortcut": "the innermost destination stride counts",
    "raster_overlap_hides_gap": "the output is cleared unless it is proved to be covered",
    "same_slot_two_offsets": "each operand has its own offset",
    "scatter_elements_add_int32": "integers are added as integers",
    "scatter_elements_max": "MAXIMUM folds",
    "scatter_elements_min": "MINIMUM folds",
    "unary_strided_destination": "the innermost destination stride counts",
}

# MNN wrote a valid table that does not mean the op. Nothing in it shows that, so we agree with MNN.
THE_TABLE_IS_WRONG = {
    "chain_concat_reshape_slice_fused": "fusion lost a region",
    "chain_pad_stride_transpose_fused": "fusion lost every region",
    "gather_nd_batch_dims": "the indices lack their batch offsets",
    "scatter_nd_slice_length": "the box is one element instead of five",
    "space_to_batch_nhwc_batch2": "batch and channel share one stride",
}


def run(case, device):
    return check(case.program, case.arrays, device, tolerance=case.tolerance)


def test_the_whole_corpus_is_here():
    divergent = {path.stem for path in (corpus.FOLDER / "divergent").glob("*.json")}
    others = {"bmm_cross_broadcast", "batch_to_space_nhwc_batch2"}
    assert (len(corpus.NAMES), divergent) == (187, {*WE_FOLLOW_THE_TABLE, *THE_TABLE_IS_WRONG, *others})


@pytest.mark.parametrize("name", corpus.NAMES)
def test_matches_mnn(name, device):
    case = corpus.load(name)
    results = run(case, device)
    for tensor, recorded in case.recorded.items():
        assert_matches(results[tensor], recorded, case.tolerance, tensor)


@pytest.mark.parametrize("name", WE_FOLLOW_THE_TABLE)
def test_where_mnn_runs_a_table_wrongly_we_follow_it(name, device):
    case = corpus.load(f"divergent/{name}")
    tensor, recorded = next(iter(case.recorded.items()))
    result = run(case, device)[tensor]
    assert_matches(result, case.intended.ravel(), case.tolerance, WE_FOLLOW_THE_TABLE[name])
    assert not np.allclose(result, recorded, atol=1e-4)


@pytest.mark.parametrize("name", THE_TABLE_IS_WRONG)
def test_where_mnn_wrote_a_wrong_table_we_run_it_as_written(name, device):
    case = corpus.load(f"divergent/{name}")
    tensor, recorded = next(iter(case.recorded.items()))
    result = run(case, device)[tensor]
    assert_matches(result, recorded, case.tolerance, THE_TABLE_IS_WRONG[name])
    assert not np.allclose(result, case.intended.ravel(), atol=1e-4)


def test_a_wrong_table_with_a_hidden_gap_gets_zeros_there(device):
    """The regions overlap and their volumes add up, so MNN leaves old memory in the gap."""
    case = corpus.load("divergent/batch_to_space_nhwc_batch2")
    written = np.zeros(72, bool)
    for step in case.program.steps[1:]:
        written[step.dst.offset + np.dot(list(np.ndindex(step.dst.size)), step.dst.strides)] = True
    assert not written.all()
    assert_matches(run(case, device)["t1"], np.where(written, case.recorded["t1"], 0))


def test_a_table_that_reads_past_its_input_is_refused():
    with pytest.raises(ValueError, match=r"commands\[0\].* 0 to 79, outside buffer 't0' of 40"):
        corpus.load("divergent/bmm_cross_broadcast")
