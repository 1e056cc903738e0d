"""What `compat/deepspeed.py` relies on, shown on a real engine in a process of its own."""

import os
from functools import partial

import pytest
import torch

from lightning_llm.compat import deepspeed as compat
from tests.harness.launch import succeed


def check_engines(folder):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__
    compat.skip_shared_memory_op(deepspeed.ops)
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    for stage in (1, 2, 3):
        check_engine(deepspeed, stage, folder)


def check_engine(deepspeed, stage, folder):
    model = torch.nn.Linear(2, 1, bias=False)
    if stage < 3:
        model.unused = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    config = {"train_batch_size": 1, "zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 64}
    engine, zero, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    reduced, gradients, written = [], [], []
    if stage < 3:
        assert callable(zero._fill_param_grad_accum_attribute)
        reduce = zero.reduce_independent_p_g_buckets_and_remove_grads
        zero.reduce_independent_p_g_buckets_and_remove_grads = lambda w, n: (reduced.append(id(w)), reduce(w, n))
        compat.FixedOrder(zero, model.parameters())
    compat.intercept_steps(optimizer, lambda parts: gradients.extend(torch.cat(parts).tolist()))
    before = deepspeed.utils.safe_get_full_fp32_param(model.weight).clone()
    engine.backward(engine(torch.tensor([3.0, 4.0])).sum())
    assert compat.gradient_norm(zero) == pytest.approx(5)
    assert reduced == ([id(model.unused), id(model.weight)] if stage < 3 else [])
    engine.step()
    assert gradients[:2] == [3, 4]
    assert deepspeed.utils.safe_get_full_fp32_param(model.weight).equal(before)
    with compat.saving_with(engine, lambda state_dict, path: written.append(path)):
        engine.save_checkpoint(folder, "tag", save_latest=False)
    assert (len(written), list(folder.rglob("*.pt"))) == (2, [])
    engine.destroy()


@pytest.mark.slow
def test_an_engine_goes_through_each_patch(tmp_path):
    succeed(partial(check_engines, tmp_path))
