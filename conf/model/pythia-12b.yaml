path: EleutherAI/pythia-12b
