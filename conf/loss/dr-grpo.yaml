name: dr-grpo
