name: ppo-clip
