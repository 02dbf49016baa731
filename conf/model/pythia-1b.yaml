path: EleutherAI/pythia-1b
