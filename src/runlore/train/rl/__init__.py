"""What PPO and GRPO are made of: prompts, rewards, the starting policy and PPO's arithmetic."""
