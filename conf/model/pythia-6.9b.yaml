path: EleutherAI/pythia-6.9b
