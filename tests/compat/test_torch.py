"""What `compat/torch.py` relies on."""

import io
import pickle
import warnings

import pytest
import torch
from torch.distributed import checkpoint

from lightning_llm.compat import torch as compat


def test_each_tensor_is_multiplied_in_place_and_counts_the_change():
    tensors = [torch.ones(2), torch.ones(1)]
    before = compat.times_changed(tensors[0])
    assert (tensors[0] + 1).sum() == 4
    assert compat.times_changed(tensors[0]) == before
    compat.multiply_each(tensors, 3)
    assert torch.cat(tensors).tolist() == [3, 3, 3]
    assert compat.times_changed(tensors[0]) > before


def test_a_dispatch_mode_sees_and_replaces_the_tensors_of_an_operation():
    seen = []

    class Doubling(compat.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append((operation.is_view, len(compat.tree_leaves(args))))
            return compat.tree_map_only(torch.is_tensor, lambda value: 2 * value, operation(*args, **kwargs or {}))

    ones = torch.ones(1)
    with Doubling():
        joined = torch.cat([ones, ones, ones])
    assert (joined.tolist(), seen) == ([2, 2, 2], [(False, 3)])


def test_a_subclass_without_a_torch_function_gives_plain_tensors():
    marked = type("Marked", (torch.Tensor,), {"__torch_function__": compat.no_torch_function})
    assert type(torch.ones(1).as_subclass(marked) + 1) is torch.Tensor


def test_an_untracked_view_shares_memory_but_has_no_base():
    view = compat.untracked_view(tensor := torch.ones(2), (1, 2))
    assert (view.data_ptr(), view._base) == (tensor.data_ptr(), None)


BOUNDS = "cum_seq_q cum_seq_k max_q max_k dropout_p is_causal"
WINDOW = {"scale", "window_size_left", "window_size_right"}


@pytest.mark.parametrize(
    ("kernel", "in_order", "by_name", "results"),
    [
        (compat.flash_attention, f"query key value {BOUNDS} return_debug_mask", WINDOW, 5),
        (
            compat.flash_attention_backward,
            f"grad_out query key value out logsumexp {BOUNDS} rng_state unused",
            WINDOW,
            3,
        ),
        (
            compat.efficient_attention,
            "query key value bias cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p custom_mask_type "
            "compute_log_sumexp",
            {"scale"},
            6,
        ),
    ],
)
def test_the_attention_kernels_take_the_arguments_that_they_are_given(kernel, in_order, by_name, results):
    schema = kernel.default._schema
    assert [each.name for each in schema.arguments if not each.kwarg_only] == in_order.split()
    assert by_name <= {each.name for each in schema.arguments}
    assert len(schema.returns) == results


def test_the_index_of_a_distributed_checkpoint_names_only_what_is_listed(tmp_path):
    class Listed(pickle.Unpickler):
        def find_class(self, module, name):
            assert name in compat.CHECKPOINT_INDEX_NAMES[module]
            return super().find_class(module, name)

    with warnings.catch_warnings(action="ignore"):
        checkpoint.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path, no_dist=True)
    assert "weight" in Listed(io.BytesIO((tmp_path / ".metadata").read_bytes())).load().state_dict_metadata
