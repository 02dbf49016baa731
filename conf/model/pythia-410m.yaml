path: EleutherAI/pythia-410m
