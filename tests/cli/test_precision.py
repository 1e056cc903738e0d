from lightning_llm.cli.run import choose_precision


def test_a_run_of_lightnings_own_deepspeed_strategy_resumes_in_the_precision_of_its_config(tmp_path):
    (checkpoint := tmp_path / "checkpoints" / "step-2.ckpt").mkdir(parents=True)
    (checkpoint / "latest").write_text("checkpoint")
    (tmp_path / "config.yaml").write_text("trainer: {precision: bf16-mixed}")
    settings = {"plugins": None, "precision": None, "strategy": "deepspeed", "accelerator": "cpu"}
    assert choose_precision(settings | {"default_root_dir": tmp_path}, None) == "bf16-mixed"
