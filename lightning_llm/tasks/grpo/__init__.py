"""Reinforcement learning from reward functions: GRPO and GSPO."""
