name: reward-model
