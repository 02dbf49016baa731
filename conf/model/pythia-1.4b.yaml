path: EleutherAI/pythia-1.4b
